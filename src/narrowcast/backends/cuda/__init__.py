"""The native paths of NVIDIA GPUs: cuBLAS's scaled matmul, and Triton kernels for the rest."""
