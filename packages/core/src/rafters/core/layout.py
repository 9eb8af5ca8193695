"""`TensorSpec`, the one description of a tensor, and the merging of its batch axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self, TypeVar

import torch

from rafters.core.tracing import guard_or_false

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its data. Strides count elements. Specs of one name view the same memory.

    Most kernels see it as rows along the last axis, and number its other axes innermost first.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # of the first element: its bytes past a multiple of 16

    @classmethod
    def of(cls, name: str, x: torch.Tensor) -> Self:
        return cls(name, x.dtype, tuple(x.shape), x.stride(), x.data_ptr() % 16)

    @classmethod
    def contiguous(cls, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Self:
        return cls(name, dtype, tuple(shape), contiguous_strides(shape))

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.shape[-2::-1]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[-2::-1]

    @property
    def row_strides(self) -> dict[str, object]:
        """The fields of a `RowStrides` in <rafters/rows/layout.cuh>."""
        return {"column": self.column_stride, "batch": self.batch_strides}

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis that is never stepped along."""
        return tuple(s * (size > 1) for size, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.steps == replace(self, strides=contiguous_strides(self.shape)).steps

    @property
    def has_packed_rows(self) -> bool:
        """Whether the last axis is dense, and it and all other steps are multiples of 16 bytes."""
        *outer, column = self.steps
        others = (self.shape[-1], *outer)
        return column == 1 and not any(n * self.dtype.itemsize % 16 for n in others)

    @property
    def is_packed(self) -> bool:
        """Whether every 16 bytes of a row can be read in one access."""
        return self.misalignment == 0 and self.has_packed_rows

    def expand(self, shape: Sequence[int]) -> Self:
        """As `Tensor.expand`."""
        return replace(
            self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.steps
        )

    def along(self, dim: int) -> Self:
        """With axis `dim` moved last. As in PyTorch, a scalar is a row of one."""
        shape, strides = ((*without(x, dim), (x or [1])[dim]) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = [1 if guard_or_false(n < 1) else n for n in shape[1:]]
    return tuple(prod(sizes[axis:]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first through the last, gaps included. No size may be 0."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def without(values: Sequence[_T], axis: int) -> tuple[_T, ...]:
    return (*values[:axis], *values[axis + 1 :])


def merge_batch_axes(*specs: TensorSpec) -> list[TensorSpec]:
    """Merges neighbouring batch axes wherever all tensors allow, down to one at the least. All have
    the first one's batch sizes, and keep their own last axis."""
    sizes: list[int] = []
    merged: list[Sequence[int]] = []  # per axis, innermost first: each tensor's stride
    for size, *strides in zip(specs[0].batch_sizes, *(x.batch_strides for x in specs), strict=True):
        if sizes and size != 1 and strides == [inner * sizes[-1] for inner in merged[-1]]:
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            merged.append(strides)
    per_tensor = zip(*merged[::-1] or [[0] * len(specs)], strict=True)
    return [
        replace(x, shape=(*(sizes[::-1] or [1]), x.shape[-1]), strides=(*own, x.column_stride))
        for x, own in zip(specs, per_tensor, strict=True)
    ]
