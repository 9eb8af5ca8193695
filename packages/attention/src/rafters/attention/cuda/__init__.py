"""The CUDA kernels: `strip` for small windows and `sm90` for large ones, both over window.cuh."""
