"""One set of Triton kernels for every rank. Only `tiling` is imported before one is chosen."""
