"""The CUDA kernels of `matmul`, each beside its launcher."""
