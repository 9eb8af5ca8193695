"""What a kernel's launcher knows about a call."""

from dataclasses import dataclass

import torch

from rafters.core.device import Gpu, gpu_of
from rafters.core.layout import Rows, View, rows_along
from rafters.core.plan import Buffer
from rafters.softmax.reference import is_extreme


@dataclass(frozen=True)
class Problem:
    """The forward reads `x`; the backward reads a gradient and the forward's result."""

    rows: Rows
    dim: int
    scale: float
    log: bool
    gpu: Gpu | None
    result: Buffer

    @property
    def device(self) -> torch.device:
        return self.result.device

    @property
    def width(self) -> int:
        return self.rows.width

    @property
    def inputs(self) -> tuple[View, ...]:
        return self.rows.views[:-1]

    @property
    def output(self) -> View:
        return self.rows.views[-1]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [view.dtype for view in self.rows.views]

    @property
    def backward(self) -> bool:
        return len(self.inputs) == 2

    @property
    def empty(self) -> bool:
        return self.width * self.rows.count == 0

    @property
    def extreme(self) -> bool:
        return is_extreme(self.scale)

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


def describe(
    inputs: tuple[torch.Tensor, ...], dim: int, scale: float, dtype: torch.dtype, *, log: bool
) -> Problem:
    first = inputs[0]
    return Problem(
        rows=rows_along(dim, inputs, dtype),
        dim=dim,
        scale=scale,
        log=log,
        gpu=gpu_of(first.device),
        result=Buffer(tuple(first.shape), dtype, first.device),
    )
