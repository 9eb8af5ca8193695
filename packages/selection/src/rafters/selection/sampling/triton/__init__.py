"""The sampler in Triton."""
