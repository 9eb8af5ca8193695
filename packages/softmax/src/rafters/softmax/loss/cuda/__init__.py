"""The CUDA kernels of the loss."""
