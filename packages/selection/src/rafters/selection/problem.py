"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod
from typing import Any

import torch
from torch import Tensor

from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes, without
from rafters.core.symbolic import lift
from rafters.core.tracing import guard_or_false

INT32_LIMIT = 2**31
INPUTS = ("scores", "starts", "ends", "page_table", "table_rows", "offsets")
PER_ROW = ("starts", "ends", "table_rows", "offsets")  # an integer for each row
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
    relative: bool = False  # results count from the window's start
    lengths: bool = False  # and so do the ends
    tables: int = 0  # that `table_rows` picks from
    table_stride: int = 0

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

    @property
    def reach(self) -> int:
        """The columns that a page table covers, counted as the results are."""
        if (table := self.tensors.get("page_table")) is None:
            return self.width
        columns: int = lift(min, self.width, table.shape[-1] * self.page_size)
        return columns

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
    if x.ndim == 0 and not guard_or_false(k != 1):
        return ()
    return (*x.shape[:dim], k, *x.shape[dim + 1 :])


def per_row(name: str, x: Tensor, rows: Sequence[int]) -> TensorSpec:
    """A tensor that broadcasts to the rows, as rows of one column."""
    strides = (*TensorSpec.of(name, x).expand(rows).strides, 0)
    return TensorSpec(name, x.dtype, (*rows, 1), strides)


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
    inputs = dict(zip(INPUTS, arguments, strict=False))
    k, dim, sort_indices, page_size, relative, lengths = arguments[len(INPUTS) :]
    rows = batch_shape(inputs["scores"], dim)
    result = TensorSpec.contiguous("indices", torch.int32, (*rows, k))
    others = [result if out is None else TensorSpec.of("indices", out)]
    others += [per_row(name, inputs[name], rows) for name in PER_ROW if inputs[name] is not None]
    paging = {}
    if inputs["page_table"] is not None:
        table, paging = TensorSpec.of("page_table", inputs["page_table"]), {"page_size": page_size}
        if inputs["table_rows"] is not None:
            paging |= {"tables": table.shape[0], "table_stride": table.strides[0]}
            table = replace(table, shape=table.shape[1:], strides=table.strides[1:])
        others.append(table.expand((*rows, table.shape[-1])))
    return _describe(
        inputs["scores"],
        k,
        dim,
        others,
        inputs=INPUTS if out is None else STRIDED,
        results=[result] if out is None else [],
        order=Order.BY_COLUMN if sort_indices else Order.ANY,
        relative=relative,
        lengths=lengths,
        **paging,
    )


def describe_indices_out(*arguments: Any) -> Problem:
    return describe_indices(*without(arguments, len(INPUTS)), out=arguments[len(INPUTS)])


def _describe(x: Tensor, k: int, dim: int, others: list[TensorSpec], **rest: Any) -> Problem:
    rows = merge_batch_axes(TensorSpec.of("scores", x).along(dim), *others)
    tensors, gpu, empty = {spec.name: spec for spec in rows}, gpu_of(x.device), x.numel() * k == 0
    dtypes = [x.dtype] * x.dtype.is_floating_point  # dispatch.py says which kernels take integers
    return Problem(tensors, k, device=x.device, gpu=gpu, dtypes=dtypes, empty=empty, **rest)
