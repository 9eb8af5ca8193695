"""The baselines' calls. Each rotates the last axis of `like`, or transforms it with that scale."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rafters.bench.baselines import home_of
from rafters.bench.job import UnsupportedError
from rafters.bench.timer import Call
from rafters.linalg import check_hadamard, hadamard_matrix, hadamard_rotate
from rafters.linalg.hadamard.matrices import default_order

_FACTOR = 256  # the largest matrix that is built on the CPU


@dataclass
class WithOwnBase:
    """Libraries disagree on Hadamard matrices, so it is checked against the one that it uses."""

    function: Callable[[Tensor], Tensor]
    x: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def oracle(self) -> Tensor:
        width = self.x.shape[-1]
        order = default_order(width)
        impulses = self.x.new_zeros(order, width)
        impulses[:, :: width // order].fill_diagonal_(1)
        base = self.function(impulses)[:, :: width // order].sign().T
        check_hadamard(base)
        return hadamard_rotate(self.x.double(), base=base)


def sglang(like: Tensor) -> Call:
    width, library = like.shape[-1], home_of("sglang")
    order, scale = default_order(width), width**-0.5
    name = "hadamard_transform" + f"_{order}n" * (order > 1)
    if (function := getattr(library, name, None)) is None:
        raise UnsupportedError(f"it has no matrix of order {order}")

    def rotate(x: Tensor) -> Tensor:
        return function(x, scale)  # type: ignore[no-any-return]

    call = WithOwnBase(rotate, like) if order > 1 else rotate
    call.detail = library.__name__  # type: ignore[attr-defined]
    return call


def quack(like: Tensor) -> Call:
    function = importlib.import_module("quack.transform.hadamard").hadamard_transform_fwd
    scale = like.shape[-1] ** -0.5
    return lambda x: function(x, scale)


def dense(like: Tensor) -> Call:
    """A product with SciPy's matrix, which is Sylvester's, or with the base times that."""
    width = like.shape[-1]
    matrix = hadamard_matrix(default_order(width), dtype=like.dtype, device=like.device)
    matrix *= width**-0.5
    while (rest := width // len(matrix)) > 1:
        factor = hadamard_matrix(min(rest, _FACTOR), dtype=like.dtype, device=like.device)
        matrix = torch.kron(matrix, factor)
    return lambda x: torch.nn.functional.linear(x, matrix)
