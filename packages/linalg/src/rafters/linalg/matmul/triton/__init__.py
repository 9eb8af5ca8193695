"""The Triton kernels of `matmul`. Importing their modules imports Triton."""
