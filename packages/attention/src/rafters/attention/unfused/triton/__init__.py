"""The Triton kernels of the two steps."""
