"""What a kernel's launcher knows about a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.device import Gpu, gpu_of
from rafters.core.layout import contiguous_strides, merged_axes, without
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.selection import reference

INT32_LIMIT = 2**31
INPUTS = ("scores", "starts", "ends", "page_table")
STRIDED = (*INPUTS, "indices")
"""The values lie as the indices do."""


class Order(IntEnum):
    ANY = 0
    BY_COLUMN = 1
    BY_SCORE = 2


class View(NamedTuple):
    """Where a tensor keeps its rows. Strides count elements, and are 0 where it is broadcast."""

    dtype: torch.dtype
    column_stride: int
    batch_strides: tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    device: torch.device
    gpu: Gpu | None
    width: int
    k: int
    batch_sizes: tuple[int, ...]
    """Innermost first. There is at least one; neighbours are merged wherever all views allow."""
    views: Mapping[str, View]
    """Those of `STRIDED` that the call has."""
    inputs: tuple[str, ...]
    """The names of the call's tensors. `out` is called "indices"."""
    results: Mapping[str, Buffer]
    definition: Callable[..., Any]
    """The reference, as a function of the call's tensors."""
    order: Order
    largest: bool = True
    page_size: int = 0
    """0 without a page table."""
    relative: bool = False

    @property
    def rows(self) -> int:
        return prod(self.batch_sizes)

    @property
    def scores(self) -> View:
        return self.views["scores"]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [self.scores.dtype]

    @property
    def has_values(self) -> bool:
        return "values" in self.results

    @property
    def empty(self) -> bool:
        return self.rows * self.width * self.k == 0

    @property
    def winners(self) -> int:
        """The most columns that a row gives."""
        return min(self.k, self.width)

    def strides(self, name: str) -> tuple[int, ...]:
        """The column's, then the batch axes'. Zeros for a tensor that the call lacks."""
        view = self.views.get(name)
        if view is None:
            return (0,) * (1 + len(self.batch_sizes))
        return (view.column_stride, *view.batch_strides)

    def chain(self, *steps: Step, **scratch: Buffer) -> ChainPlan:
        buffers = {**self.results, **scratch}
        return ChainPlan(self.device, self.inputs, buffers, steps, tuple(self.results))


def width_of(x: Tensor, dim: int) -> int:
    """As in PyTorch, a scalar is a row of one."""
    return x.shape[dim] if x.ndim else 1


def batch_shape(x: Tensor, dim: int) -> tuple[int, ...]:
    return without(x.shape, dim)


def topk_shape(x: Tensor, k: int, dim: int) -> tuple[int, ...]:
    return () if x.ndim == 0 and k == 1 else (*x.shape[:dim], k, *x.shape[dim + 1 :])


def describe_topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Problem:
    shape = topk_shape(x, k, dim)
    indices = _along(dim, torch.int64, contiguous_strides(shape))
    return _describe(
        x,
        k,
        dim,
        {"indices": indices},
        inputs=INPUTS[:1],
        results={
            "values": Buffer(shape, x.dtype, x.device),
            "indices": Buffer(shape, torch.int64, x.device),
        },
        definition=lambda x: reference.topk(x, k, dim, largest, sorted),
        order=Order.BY_SCORE if sorted else Order.BY_COLUMN,
        largest=largest,
    )


def describe_indices(*arguments: Any, out: Tensor | None = None) -> Problem:
    """Takes the arguments of `reference.topk_indices`."""
    (scores, starts, ends, page_table), options = arguments[:4], arguments[4:]
    k, dim, sort_indices, page_size, relative = options
    rows = batch_shape(scores, dim)
    strides = contiguous_strides((*rows, k)) if out is None else out.stride()
    views = {"indices": _along(len(rows), torch.int32, strides)}
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            views[name] = View(bound.dtype, 0, bound.expand(rows).stride())
    if page_table is not None:
        table = page_table.expand(*rows, page_table.shape[-1])
        views["page_table"] = _along(len(rows), torch.int32, table.stride())
    return _describe(
        scores,
        k,
        dim,
        views,
        inputs=INPUTS,
        results={"indices": Buffer((*rows, k), torch.int32, scores.device)},
        definition=lambda *tensors: reference.topk_indices(*tensors, *options),
        order=Order.BY_COLUMN if sort_indices else Order.ANY,
        page_size=0 if page_table is None else page_size,
        relative=relative,
    )


def describe_indices_out(*arguments: Any) -> Problem:
    options = arguments[5:]
    return replace(
        describe_indices(*arguments[:4], *options, out=arguments[4]),
        inputs=STRIDED,
        results={},
        definition=lambda *tensors: reference.topk_indices_out(*tensors, *options),
    )


def _along(dim: int, dtype: torch.dtype, strides: Sequence[int]) -> View:
    return View(dtype, strides[dim] if strides else 1, without(strides, dim))


def _describe(x: Tensor, k: int, dim: int, others: dict[str, View], **rest: Any) -> Problem:
    views = {"scores": _along(dim, x.dtype, x.stride()), **others}
    sizes, steps = merged_axes(batch_shape(x, dim), [v.batch_strides for v in views.values()])
    views = {
        name: view._replace(batch_strides=step)
        for (name, view), step in zip(views.items(), steps, strict=True)
    }
    return Problem(x.device, gpu_of(x.device), width_of(x, dim), k, sizes, views, **rest)
