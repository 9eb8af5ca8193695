"""Tensors of one shape, seen as rows along one axis, so that kernels can read them in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch


@dataclass(frozen=True)
class View:
    """Where one tensor keeps its rows. Strides count elements."""

    dtype: torch.dtype
    column_stride: int
    batch_strides: tuple[int, ...]
    misalignment: int
    """Of its first element: the bytes past a multiple of 16."""

    def aligns_with(self, other: "View", pack: int) -> bool:
        """Whether its aligned runs of `pack` elements are contiguous, and cover the same columns
        as those of `other`, an aligned view."""
        strides = zip(self.batch_strides, other.batch_strides, strict=True)
        return (
            self.column_stride == 1
            and self.misalignment % (pack * self.dtype.itemsize) == 0
            and all((own - others) % pack == 0 for own, others in strides)
        )


@dataclass(frozen=True)
class Rows:
    width: int
    batch_sizes: tuple[int, ...]
    """Innermost first. There is at least one; neighbours are merged wherever all views allow."""
    views: tuple[View, ...]

    @property
    def count(self) -> int:
        return prod(self.batch_sizes)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod([max(n, 1) for n in shape[axis + 1 :]]) for axis in range(len(shape)))


def without(values: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*values[:axis], *values[axis + 1 :])


def merged_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The sizes, and each tensor's strides, innermost first and with at least one axis.
    Neighbours are merged wherever all tensors allow."""
    sizes: list[int] = []
    steps: list[list[int]] = []  # per axis, per tensor
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        step = [stride[axis] for stride in strides]
        if sizes and step == [inner * sizes[-1] for inner in steps[-1]]:
            sizes[-1] *= shape[axis]
        else:
            sizes.append(shape[axis])
            steps.append(step)
    if not sizes:
        sizes, steps = [1], [[0] * len(strides)]
    return tuple(sizes), list(zip(*steps, strict=True))


def rows_along(dim: int, inputs: Sequence[torch.Tensor], result_dtype: torch.dtype) -> Rows:
    """The views are those of `inputs`, then that of a new contiguous result of their shape."""
    shape = tuple(inputs[0].shape) or (1,)
    strides = [x.stride() or (1,) for x in inputs] + [contiguous_strides(shape)]
    dim %= len(shape)

    sizes, steps = merged_axes(without(shape, dim), [without(stride, dim) for stride in strides])
    dtypes = [x.dtype for x in inputs] + [result_dtype]
    misalignments = [x.data_ptr() % 16 for x in inputs] + [0]
    views = tuple(
        View(dtype, stride[dim] if shape[dim] > 1 else 1, batch, misalignment)
        for dtype, stride, batch, misalignment in zip(
            dtypes, strides, steps, misalignments, strict=True
        )
    )
    return Rows(shape[dim], sizes, views)
