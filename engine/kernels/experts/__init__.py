"""The kernels of a mixture of experts, and the grouped GEMM with weights that stay packed."""
