"""The CUDA kernels, each beside its launcher."""
