"""The CUDA kernels. Each `NAME.cu` has its launcher in `NAME.py`."""
