"""Linear algebra: Hadamard transforms, to rotate activations before quantising them."""

from rafters.linalg.hadamard.matrices import check_hadamard, hadamard_matrix
from rafters.linalg.hadamard.ops import hadamard_quantize, hadamard_rotate, hadamard_transform

__all__ = [
    "check_hadamard",
    "hadamard_matrix",
    "hadamard_quantize",
    "hadamard_rotate",
    "hadamard_transform",
]
