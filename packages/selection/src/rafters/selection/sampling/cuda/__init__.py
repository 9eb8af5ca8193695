"""The sampler in CUDA."""
