"""Linear algebra: matrix products, and Hadamard transforms to rotate before quantising."""

from rafters.linalg.hadamard.matrices import check_hadamard, hadamard_matrix
from rafters.linalg.hadamard.ops import hadamard_quantize, hadamard_rotate, hadamard_transform
from rafters.linalg.matmul.layers import Linear, replace_linears
from rafters.linalg.matmul.linear import linear
from rafters.linalg.matmul.ops import matmul

__all__ = [
    "Linear",
    "check_hadamard",
    "hadamard_matrix",
    "hadamard_quantize",
    "hadamard_rotate",
    "hadamard_transform",
    "linear",
    "matmul",
    "replace_linears",
]
