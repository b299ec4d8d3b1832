"""MLA's kernels for Hopper, in Gluon. Each group of warps in a program has a job of its own."""
