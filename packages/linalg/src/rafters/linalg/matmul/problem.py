"""What a kernel's launcher knows about a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from rafters.core.device import Gpu, gpu_of
from rafters.core.integers import ceil_div
from rafters.core.layout import contiguous_strides, merged_axes
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.core.precision import torch_rounds_float32
from rafters.linalg.matmul.checks import result_shape


@dataclass(frozen=True)
class Matrices:
    """A tensor without its data, as a batch of matrices. Strides count elements.

    A line is a row of `a` or of the result, or a column of `b`.
    """

    name: str
    dtype: torch.dtype
    lines: int
    length: int
    line_stride: int
    step: int
    """Along a line."""
    batch_sizes: tuple[int, ...]
    """Innermost first. It is 1 along an axis over which the tensor is broadcast."""
    batch_strides: tuple[int, ...]
    misalignment: int = 0
    """Of its first element: the bytes past a multiple of 16."""

    @property
    def count(self) -> int:
        """Of distinct matrices."""
        return prod(self.batch_sizes)

    @property
    def megabytes(self) -> float:
        return self.count * self.lines * self.length * self.dtype.itemsize / 1e6

    @property
    def strides(self) -> tuple[int, ...]:
        return self.line_stride, self.step, *self.batch_strides

    def transposed(self) -> "Matrices":
        sizes = {"lines": self.length, "length": self.lines}
        return replace(self, **sizes, line_stride=self.step, step=self.line_stride)  # type: ignore[arg-type]

    @property
    def has_aligned_lines(self) -> bool:
        """Whether each line is contiguous, and starts at a multiple of 16 bytes."""
        starts = (self.line_stride if self.lines > 1 else 0, *self.batch_strides)
        offsets = (self.misalignment, *(stride * self.dtype.itemsize for stride in starts))
        return (self.step == 1 or self.length == 1) and all(n % 16 == 0 for n in offsets)

    def packed(self, name: str, dtype: torch.dtype, line_stride: int) -> "Matrices":
        """A copy with contiguous lines, which holds each distinct matrix once."""
        strides = tuple(
            prod(self.batch_sizes[:axis]) * self.lines * line_stride if size > 1 else 0
            for axis, size in enumerate(self.batch_sizes)
        )
        return Matrices(
            name, dtype, self.lines, self.length, line_stride, 1, self.batch_sizes, strides
        )


@dataclass(frozen=True)
class Problem:
    device: torch.device
    gpu: Gpu | None
    precision: str
    a: Matrices
    b: Matrices
    out: Matrices
    shape: tuple[int, ...]
    """The result's."""
    has_out: bool
    torch_rounds: bool
    """Whether PyTorch's global switches keep its own product from true float32."""

    @property
    def dtype(self) -> torch.dtype:
        return self.a.dtype

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [self.dtype]

    @property
    def is_float32(self) -> bool:
        """And not TF32."""
        return self.dtype == torch.float32 and self.precision == "fp32"

    @property
    def rows(self) -> int:
        return self.a.lines

    @property
    def columns(self) -> int:
        return self.b.lines

    @property
    def depth(self) -> int:
        return self.a.length

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.out.batch_sizes

    @property
    def empty(self) -> bool:
        """Whether there is nothing to multiply."""
        return prod(self.shape) == 0 or self.depth == 0

    @property
    def megabytes(self) -> float:
        """The least traffic."""
        return self.a.megabytes + self.b.megabytes + self.out.megabytes

    def tiles(self, rows: int, columns: int) -> int:
        return self.out.count * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)

    def chain(self, steps: Sequence[Step], **scratch: Buffer) -> ChainPlan:
        """The steps read "a" and "b", and write "out"."""
        inputs = ("a", "b", "out") if self.has_out else ("a", "b")
        results: Mapping[str, Buffer] = (
            {} if self.has_out else {"out": Buffer(self.shape, self.dtype, self.device)}
        )
        return ChainPlan(self.device, inputs, {**results, **scratch}, steps, [*results])


def describe(a: Tensor, b: Tensor, out: Tensor | None, precision: str) -> Problem:
    """Batch axes over which `b` is broadcast become rows, where the strides allow."""
    shape = tuple(result_shape(a, b))
    a_rows = _axes(a.shape, a.stride(), no_rows=a.ndim == 1)
    b_rows = _axes(b.shape, b.stride(), no_columns=b.ndim == 1)
    out_strides = contiguous_strides(shape) if out is None else out.stride()
    out_rows = _axes(shape, out_strides, no_rows=a.ndim == 1, no_columns=b.ndim == 1)
    (depth, a_step), (_, b_step), (columns, out_step) = a_rows[-1], b_rows[-2], out_rows[-1]

    outer = [size for size, _ in out_rows[:-1]]
    sizes, strides = merged_axes(
        outer,
        [
            [0] * (len(outer) - len(axes)) + [stride if size > 1 else 0 for size, stride in axes]
            for axes in (a_rows[:-1], [*b_rows[:-2], (1, 0)], out_rows[:-1])
        ],
    )
    if strides[1][0] != 0:  # each matrix has one row
        sizes, strides = (1, *sizes), [(0, *own) for own in strides]
    if len(sizes) == 1:
        sizes, strides = (*sizes, 1), [(*own, 0) for own in strides]

    def matrices(name: str, x: Tensor | None, *plane: int, batch: tuple[int, ...]) -> Matrices:
        own = tuple(size if stride else 1 for size, stride in zip(sizes[1:], batch, strict=True))
        lines, length, line_stride, step = plane
        misalignment = 0 if x is None else x.data_ptr() % 16
        return Matrices(name, a.dtype, lines, length, line_stride, step, own, batch, misalignment)

    (a_line, *_), _, (out_line, *_) = strides
    return Problem(
        a.device,
        gpu_of(a.device),
        precision,
        matrices("a", a, sizes[0], depth, a_line, a_step, batch=strides[0][1:]),
        matrices("b", b, columns, depth, b_rows[-1][1], b_step, batch=strides[1][1:]),
        matrices("out", out, sizes[0], columns, out_line, out_step, batch=strides[2][1:]),
        shape,
        out is not None,
        torch_rounds_float32(a.device.type),
    )


def _axes(
    shape: Sequence[int], strides: Sequence[int], no_rows: bool = False, no_columns: bool = False
) -> list[tuple[int, int]]:
    """Sizes and strides, with an axis of one element for each that a vector lacks."""
    axes = list(zip(shape, strides, strict=True))
    if no_columns:
        axes.append((1, 0))
    if no_rows:
        axes.insert(len(axes) - 1, (1, 0))
    return axes
