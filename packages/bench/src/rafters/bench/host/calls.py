"""A small call of each operator, and what PyTorch and the rivals offer in its place."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rafters import selection, softmax  # as modules: asv also runs this on older commits
from rafters.attention import na2d
from rafters.bench.timer import Call, Inputs
from rafters.linalg import hadamard_matrix, hadamard_transform, matmul

_Shapes = Sequence[tuple[int, ...]]
_SIDES = 36


@dataclass(frozen=True)
class SmallCall:
    ours: Callable[[str], Call]
    """From a backend."""
    counterpart: Callable[[Tensor], Call]
    """From the first input, for whose dtype and device it may prepare."""
    shapes: Callable[[int], _Shapes]
    """Of its inputs. Each number gives another size, and `USUAL` the usual one."""
    dtype: torch.dtype = torch.float32
    counterpart_layout: Callable[[Tensor], Tensor] | None = None
    """Set if the counterpart computes another function, of tensors in this form."""
    rivals: Mapping[str, Call] = field(default_factory=dict)
    dtype_under_autocast: torch.dtype = torch.bfloat16

    def inputs(self, number: int, device: str, dtype: torch.dtype | None = None) -> Inputs:
        shapes, dtype = self.shapes(number), dtype or self.dtype
        return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)


USUAL, SIZES = 255, _SIDES**2
"""There are more sizes than a plan cache holds, so a loop over them finds none there."""


def _rows(width: int, *others: tuple[int, ...]) -> Callable[[int], _Shapes]:
    return lambda number: [(number + 1, width), *others]


def _images(number: int) -> _Shapes:
    return [(1, 16 + number // _SIDES, 16 + number % _SIDES, 4, 32)] * 3


def _dense_hadamard(like: Tensor) -> Call:
    matrix = hadamard_matrix(like.shape[-1], dtype=like.dtype).to(like.device)
    return lambda x: torch.matmul(x, matrix)


@functools.cache
def _targets(rows: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device) % 256


def _torch_cross_entropy(x: Tensor) -> Tensor:
    """Without the cast, CUDA's autocast rounds the log-probabilities to 16 bits."""
    return torch.nn.functional.cross_entropy(x.float(), _targets(len(x), x.device))


def _min_p(x: Tensor) -> Tensor:
    is_cut = x < x.amax(-1, keepdim=True).float() + math.log(0.1)
    return x.masked_fill(is_cut, -math.inf).softmax(-1, torch.float32)


def _natten(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = importlib.import_module("natten").na2d(q, k, v, 7)
    return out


def _sgl_kernel(x: Tensor) -> Tensor:
    lengths = torch.tensor([x.shape[1]] * len(x), dtype=torch.int32).to(x.device)
    indices: Tensor = importlib.import_module("sgl_kernel").fast_topk_v2(x, lengths, 2048)
    return indices


SMALL_CALLS = {
    "softmax": SmallCall(
        lambda backend: lambda x: softmax.softmax(x, backend=backend),
        lambda _: lambda x: torch.softmax(x, -1),
        _rows(256),
    ),
    "cross_entropy": SmallCall(
        lambda backend: (
            lambda x: softmax.cross_entropy(x, _targets(len(x), x.device), backend=backend)
        ),
        lambda _: _torch_cross_entropy,
        _rows(256),
    ),
    "topk": SmallCall(
        lambda backend: lambda x: selection.topk(x, 8, backend=backend)[0],
        lambda _: lambda x: torch.topk(x, 8)[0],
        _rows(256),
    ),
    "topk_indices": SmallCall(
        lambda backend: lambda x: selection.topk_indices(x, 2048, backend=backend),
        lambda _: lambda x: torch.topk(x, 2048, sorted=False)[1],
        _rows(8192),
        rivals={"sgl_kernel": _sgl_kernel},
    ),
    "sampling_probs": SmallCall(
        lambda backend: lambda x: selection.sampling_probs(x, min_p=0.1, backend=backend),
        lambda _: _min_p,
        _rows(256),
    ),
    "route": SmallCall(
        lambda backend: lambda x: selection.route(x, 8, backend=backend)[0],
        lambda _: lambda x: x.topk(8)[0].softmax(-1, torch.promote_types(x.dtype, torch.float32)),
        _rows(256),
    ),
    "hadamard_transform": SmallCall(
        lambda backend: lambda x: hadamard_transform(x, backend=backend),
        _dense_hadamard,
        _rows(256),
    ),
    "matmul": SmallCall(
        lambda backend: lambda a, b: matmul(a, b, backend=backend),
        lambda _: lambda a, b: torch.matmul(a, b),
        _rows(256, (256, 256)),
        dtype_under_autocast=torch.float32,
    ),
    "na2d": SmallCall(
        lambda backend: lambda q, k, v: na2d(q, k, v, 7, backend=backend),
        lambda _: lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v),
        _images,
        torch.bfloat16,
        lambda x: x.flatten(1, 2).transpose(1, 2).contiguous(),
        {"natten": _natten},
    ),
}
