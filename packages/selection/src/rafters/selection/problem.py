"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any

import torch
from torch import Tensor

from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes, without

INT32_LIMIT = 2**31
INPUTS = ("scores", "starts", "ends", "page_table")
STRIDED = (*INPUTS, "indices")  # the values have the strides of the indices


class Order(IntEnum):
    ANY = 0
    BY_COLUMN = 1
    BY_SCORE = 2


@dataclass(frozen=True)
class Problem(BaseProblem):
    tensors: Mapping[str, TensorSpec]  # those that the call has, as rows; `out` is "indices"
    k: int
    order: Order
    largest: bool = True
    page_size: int = 0  # 0 without a page table
    relative: bool = False

    @property
    def scores(self) -> TensorSpec:
        return self.tensors["scores"]

    @property
    def rows(self) -> int:
        return prod(self.scores.batch_sizes)

    @property
    def width(self) -> int:
        return self.scores.shape[-1]

    @property
    def winners(self) -> int:
        """The most columns that a row gives."""
        return min(self.k, self.width)

    def strides(self, name: str) -> tuple[int, ...]:
        """The column's, then the batch axes'. Zeros for a tensor that the call lacks."""
        x = self.tensors.get(name)
        return x.strides[::-1] if x else (0,) * len(self.scores.shape)


def width_of(x: Tensor, dim: int) -> int:
    """As in PyTorch, a scalar is a row of one."""
    return x.shape[dim] if x.ndim else 1


def batch_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    return without(x.shape, dim)


def topk_shape(x: Tensor, k: int, dim: int) -> tuple[int, ...]:
    return () if x.ndim == 0 and k == 1 else (*x.shape[:dim], k, *x.shape[dim + 1 :])


def describe_topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Problem:
    values = TensorSpec.contiguous("values", x.dtype, topk_shape(x, k, dim))
    results = [values, replace(values, name="indices", dtype=torch.int64)]
    return _describe(
        x,
        k,
        dim,
        [result.along(dim) for result in results],
        inputs=INPUTS[:1],
        results=results,
        order=Order.BY_SCORE if sorted else Order.BY_COLUMN,
        largest=largest,
    )


def describe_indices(*arguments: Any, out: Tensor | None = None) -> Problem:
    """Takes the arguments of `reference.topk_indices`."""
    (scores, starts, ends, page_table), options = arguments[:4], arguments[4:]
    k, dim, sort_indices, page_size, relative = options
    rows = batch_shape(scores, dim)
    result = TensorSpec.contiguous("indices", torch.int32, (*rows, k))
    others = [result if out is None else TensorSpec.of("indices", out)]
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            strides = (*TensorSpec.of(name, bound).expand(rows).strides, 0)
            others.append(TensorSpec(name, bound.dtype, (*rows, 1), strides))
    if page_table is not None:
        others.append(TensorSpec.of("page_table", page_table).expand((*rows, page_table.shape[-1])))
    return _describe(
        scores,
        k,
        dim,
        others,
        inputs=INPUTS if out is None else STRIDED,
        results=[result] if out is None else [],
        order=Order.BY_COLUMN if sort_indices else Order.ANY,
        page_size=0 if page_table is None else page_size,
        relative=relative,
    )


def describe_indices_out(*arguments: Any) -> Problem:
    return describe_indices(*arguments[:4], *arguments[5:], out=arguments[4])


def _describe(x: Tensor, k: int, dim: int, others: list[TensorSpec], **rest: Any) -> Problem:
    rows = merge_batch_axes(TensorSpec.of("scores", x).along(dim), *others)
    tensors, gpu, empty = {spec.name: spec for spec in rows}, gpu_of(x.device), x.numel() * k == 0
    return Problem(tensors, k, device=x.device, gpu=gpu, dtypes=[x.dtype], empty=empty, **rest)
