"""Compiles Triton kernels for AMD's CDNA cards on a machine that has none."""
