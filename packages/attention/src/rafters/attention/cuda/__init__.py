"""The CUDA kernels of neighborhood attention."""
