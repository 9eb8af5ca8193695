"""The Triton kernels of the loss."""
