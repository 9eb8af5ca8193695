"""What a kernel's launcher knows about a call."""

from dataclasses import dataclass, replace
from math import prod

import torch

from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.layout import TensorSpec, merge_batch_axes


@dataclass(frozen=True)
class Problem(BaseProblem):
    """The forward reads `x`; the backward reads a gradient and the forward's result."""

    tensors: list[TensorSpec]  # as rows: the inputs, then the output
    scale: float
    log: bool

    @property
    def output(self) -> TensorSpec:
        return self.tensors[-1]

    @property
    def rows(self) -> int:
        return prod(self.output.batch_sizes)

    @property
    def width(self) -> int:
        return self.output.shape[-1]

    @property
    def backward(self) -> bool:
        return len(self.inputs) == 2

    @property
    def sign(self) -> int:
        """What the forward kernels multiply by as they load, so that they see a positive scale."""
        return 1 if self.backward else (self.scale > 0) - (self.scale < 0)

    @property
    def remaining_scale(self) -> float:
        """The scale, given that `sign` has been applied."""
        return self.scale if self.backward else abs(self.scale) or 1.0

    @property
    def pack(self) -> int:
        """How many columns one 16-byte access can take."""
        widest = max(dtype.itemsize for dtype in self.dtypes)
        return 16 // widest if self.output.column_stride == 1 else 1

    def vectorized(self, pack: int) -> list[bool]:
        """For each tensor, whether the output's aligned packs are contiguous and aligned there."""
        outputs = self.output.batch_strides
        return [
            x.column_stride == 1
            and x.misalignment % (pack * x.dtype.itemsize) == 0
            and all((a - b) % pack == 0 for a, b in zip(x.batch_strides, outputs, strict=True))
            for x in self.tensors
        ]

    @property
    def has_whole_packs(self) -> bool:
        """Whether every row of every tensor is whole, aligned packs."""
        return self.width % self.pack == 0 and all(self.vectorized(self.pack))


def describe(
    inputs: tuple[torch.Tensor, ...], dim: int, scale: float, dtype: torch.dtype, *, log: bool
) -> Problem:
    first, names = inputs[0], ("x",) if len(inputs) == 1 else ("grad", "y")
    result = TensorSpec.contiguous("output", dtype, first.shape)
    rows = [x.along(dim % max(first.ndim, 1)) for x in (*map(TensorSpec.of, names, inputs), result)]
    if rows[0].shape[-1] <= 1:
        rows = [replace(x, strides=(*x.strides[:-1], 1)) for x in rows]
    return Problem(
        merge_batch_axes(*rows),
        scale,
        log,
        device=first.device,
        gpu=gpu_of(first.device),
        inputs=names,
        results=[result],
        dtypes=[x.dtype for x in rows],
        empty=first.numel() == 0,
    )
