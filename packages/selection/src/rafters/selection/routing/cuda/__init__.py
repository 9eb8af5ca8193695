"""The router in CUDA."""
