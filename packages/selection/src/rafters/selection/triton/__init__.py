"""The Triton kernels. This module does not import Triton."""
