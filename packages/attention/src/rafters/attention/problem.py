"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import torch

from rafters.attention.window import Window
from rafters.core.device import Gpu, gpu_of
from rafters.core.layout import contiguous_strides

FORWARD_INPUTS = ("q", "k", "v", "rpb", "mask", "more_k", "more_v")
BACKWARD_INPUTS = (*FORWARD_INPUTS, "out", "lse", "grad", "grad_lse")


@dataclass(frozen=True)
class Operand:
    """A tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes

    @classmethod
    def of(cls, x: torch.Tensor) -> Self:
        return cls(x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis that is never stepped along."""
        return tuple(s * (size > 1) for size, s in zip(self.shape, self.strides, strict=True))

    @property
    def has_packed_rows(self) -> bool:
        """Whether the last axis is dense, and it and all other steps are multiples of 16 bytes."""
        *outer, channel = self.steps
        sizes = (self.shape[-1], *outer)
        return channel == 1 and not any(size * self.dtype.itemsize % 16 for size in sizes)

    @property
    def is_packed(self) -> bool:
        """Whether every 16 bytes of a row can be read in one access."""
        return self.aligned and self.has_packed_rows


@dataclass(frozen=True)
class Problem:
    operands: Mapping[str, Operand | None]
    """By the names in `FORWARD_INPUTS` or `BACKWARD_INPUTS`."""
    options: tuple[Any, ...]
    """As the operator's schema lists them."""
    windows: tuple[Window, ...]
    scale: float
    device: torch.device
    gpu: Gpu | None

    def __getitem__(self, name: str) -> Operand:
        """One that is there."""
        if (operand := self.operands[name]) is None:
            raise KeyError(name)
        return operand

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [x.dtype for x in self.operands.values() if x and x.dtype != torch.bool]

    @property
    def heads_first(self) -> Any:
        """The order in memory of the output, or of each of the gradients of q, k and v."""
        return self.options[5]

    @property
    def needs_drpb(self) -> bool:
        return bool(self.options[6])

    @property
    def batches(self) -> int:
        return self["k"].shape[0]

    @property
    def heads(self) -> int:
        return self["q"].shape[-2]

    @property
    def key_heads(self) -> int:
        return self["k"].shape[-2]

    @property
    def dim(self) -> int:
        return self["k"].shape[-1]

    @property
    def value_dim(self) -> int:
        return self["v"].shape[-1]

    @property
    def additional(self) -> int:
        """How many additional keys there are."""
        return keys.shape[1] if (keys := self.operands["more_k"]) else 0

    @property
    def empty(self) -> bool:
        return prod(self["q"].shape) == 0


def windows_of(grid: Sequence[int], *options: Sequence[Any]) -> tuple[Window, ...]:
    """From `kernel_size`, `stride`, `dilation` and `is_causal`, each with a value per axis."""
    return tuple(Window(*axis) for axis in zip(grid, *options, strict=True))


def dense_strides(shape: Sequence[int], heads_first: bool) -> tuple[int, ...]:
    """Of `[B, *grid, H, D]`: contiguous, or a view of contiguous `[B, H, *grid, D]`."""
    if not heads_first:
        return contiguous_strides(shape)
    batch, head, *grid, channel = contiguous_strides((shape[0], shape[-2], *shape[1:-2], shape[-1]))
    return (batch, *grid, head, channel)


def scale_of(query: torch.Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def describe(names: Sequence[str], *arguments: Any) -> Problem:
    """From the checked arguments of the forward or the backward."""
    operands = {
        name: x if x is None else Operand.of(x) for name, x in zip(names, arguments, strict=False)
    }
    query, options = arguments[0], arguments[len(names) :]
    return Problem(
        operands=operands,
        options=options,
        windows=windows_of(query.shape[1:-2], *options[:4]),
        scale=scale_of(query, options[4]),
        device=query.device,
        gpu=gpu_of(query.device),
    )
