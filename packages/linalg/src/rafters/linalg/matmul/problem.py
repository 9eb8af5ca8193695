"""What a kernel's launcher knows about a call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from rafters.core.backend import BaseProblem
from rafters.core.device import gpu_of
from rafters.core.integers import ceil_div
from rafters.core.layout import TensorSpec, contiguous_strides, merge_batch_axes
from rafters.core.precision import torch_rounds_float32
from rafters.linalg.matmul.checks import matmul_shape

LINEAR_INPUTS = ("a", "b", "bias")


class Matrices(TensorSpec):
    """A tensor as `[*batch, rows, columns]`. A broadcast batch axis has size 1 and stride 0."""

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.shape[-3::-1]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[-3::-1]

    @cached_property
    def count(self) -> int:
        """Of distinct matrices."""
        return prod(self.batch_sizes)

    @property
    def megabytes(self) -> float:
        return prod(self.shape) * self.dtype.itemsize / 1e6

    @property
    def has_aligned_rows(self) -> bool:
        """Whether each row is contiguous, and starts at a multiple of 16 bytes."""
        starts = (self.row_stride if self.rows > 1 else 0, *self.batch_strides)
        offsets = (self.misalignment, *(stride * self.dtype.itemsize for stride in starts))
        return (self.column_stride == 1 or self.columns == 1) and all(n % 16 == 0 for n in offsets)

    def transposed(self) -> "Matrices":
        return self.along(len(self.shape) - 2)

    def with_columns(self, columns: int) -> "Matrices":
        return replace(self, shape=(*self.shape[:-1], columns))

    def packed(self, name: str, dtype: torch.dtype, columns: int) -> "Matrices":
        """A contiguous buffer with rows of this length, which holds each distinct matrix once."""
        shape = (*self.shape[:-1], columns)
        sizes_and_strides = zip(shape[:-2], contiguous_strides(shape), strict=False)
        batch = (stride * (size > 1) for size, stride in sizes_and_strides)
        return Matrices(name, dtype, shape, (*batch, columns, 1))


@dataclass(frozen=True)
class Problem(BaseProblem):
    precision: str
    a: Matrices  # M x K
    b: Matrices  # transposed: N x K
    out: Matrices  # M x N
    shape: tuple[int, ...]  # of the result, as the caller sees it
    ranks: tuple[int, int]  # of the operands, likewise
    torch_rounds: bool  # whether PyTorch's global switches keep its own product from true float32
    autocast: bool  # whether CUDA's is on
    bias: Matrices | None = None  # M x N, with a stride of 0 along one of them
    last_k: int | None = None  # if K is split along the first batch axis: that of the last split

    @property
    def dtype(self) -> torch.dtype:
        return self.a.dtype

    @property
    def matrices(self) -> dict[str, Matrices]:
        return {"a": self.a, "b": self.b, "out": self.out}

    @property
    def pointers(self) -> dict[str, TensorSpec | None]:
        out: TensorSpec = self.out
        if self.last_k is not None:
            out = TensorSpec.contiguous(out.name, out.dtype, (3 * self.partials,))
        return {"a": self.a, "b": self.b, "bias": self.bias, "out": out}

    @property
    def partials(self) -> int:
        """How many float32 partial sums a split K has. As many in float64 follow them."""
        return 0 if self.last_k is None else self.out.count * self.out.batch_strides[0]

    def transposed(self) -> "Problem":
        """B times A, which gives the transposed result."""
        bias = self.bias and self.bias.transposed()
        return replace(self, a=self.b, b=self.a, out=self.out.transposed(), bias=bias)

    @cached_property
    def is_float32(self) -> bool:
        """And not TF32."""
        return self.dtype == torch.float32 and self.precision == "fp32"

    @cached_property
    def m(self) -> int:
        return self.a.rows

    @cached_property
    def n(self) -> int:
        return self.b.rows

    @cached_property
    def k(self) -> int:
        return self.a.columns

    @property
    def megabytes(self) -> float:
        """The least traffic."""
        return self.a.megabytes + self.b.megabytes + self.out.megabytes

    def tiles(self, rows: int, columns: int) -> int:
        return self.out.count * ceil_div(self.m, rows) * ceil_div(self.n, columns)


def describe(
    a: Tensor, b: Tensor, out: Tensor | None, precision: str, out_dtype: torch.dtype | None = None
) -> Problem:
    dtype = (out_dtype or a.dtype) if out is None else out.dtype
    return _describe(a, TensorSpec.of("b", b), out, precision, dtype)


def describe_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, out_dtype: torch.dtype | None
) -> Problem:
    b = TensorSpec.of("b", weight).along(0)
    problem = replace(_describe(x, b, None, precision, out_dtype or x.dtype), inputs=LINEAR_INPUTS)
    if bias is None:
        return problem
    strides = (0, sum(TensorSpec.of("bias", bias).steps))
    return replace(problem, bias=Matrices("bias", bias.dtype, (problem.m, problem.n), strides))


def _describe(
    a: Tensor, b: TensorSpec, out: Tensor | None, precision: str, out_dtype: torch.dtype
) -> Problem:
    """Batch axes over which `b` is broadcast become rows, where the strides allow."""
    shape, b_ndim = tuple(matmul_shape(a.shape, b.shape)), len(b.shape)
    a_rows = _axes(a.shape, a.stride(), no_rows=a.ndim == 1)
    b_rows = _axes(b.shape, b.strides, no_columns=b_ndim == 1)
    out_strides = contiguous_strides(shape) if out is None else out.stride()
    out_rows = _axes(shape, out_strides, no_rows=a.ndim == 1, no_columns=b_ndim == 1)
    (k, a_step), (_, b_step), (n, out_step) = a_rows[-1], b_rows[-2], out_rows[-1]

    # Merge the result's batch axes and rows. The innermost of the merged axes is M.
    outer = [size for size, _ in out_rows[:-1]]

    def as_rows(axes: list[tuple[int, int]]) -> TensorSpec:
        own = [stride if size > 1 else 0 for size, stride in axes]
        return TensorSpec("", a.dtype, (*outer, 1), (*[0] * (len(outer) - len(own)), *own, 0))

    merged = merge_batch_axes(*map(as_rows, (a_rows[:-1], [*b_rows[:-2], (1, 0)], out_rows[:-1])))
    sizes, strides = merged[0].shape[:-1], [x.strides[:-1] for x in merged]
    if strides[1][-1] != 0:  # each matrix has one row
        sizes, strides = (*sizes, 1), [(*own, 0) for own in strides]
    if len(sizes) == 1:
        sizes, strides = (1, *sizes), [(0, *own) for own in strides]

    def matrices(x: TensorSpec, plane: tuple[int, int], *own: int) -> Matrices:
        batch = (size if stride else 1 for size, stride in zip(sizes[:-1], own, strict=False))
        return Matrices(x.name, x.dtype, (*batch, *plane), own, x.misalignment)

    result = TensorSpec.contiguous("out", out_dtype, shape)
    return Problem(
        precision,
        matrices(TensorSpec.of("a", a), (sizes[-1], k), *strides[0], a_step),
        matrices(b, (n, k), *strides[1][:-1], b_rows[-1][1], b_step),
        matrices(
            result if out is None else TensorSpec.of("out", out),
            (sizes[-1], n),
            *strides[2],
            out_step,
        ),
        shape,
        (a.ndim, b_ndim),
        torch_rounds_float32(a.device.type),
        torch.is_autocast_enabled(),
        device=a.device,
        gpu=gpu_of(a.device),
        inputs=("a", "b") if out is None else ("a", "b", "out"),
        results=[result] if out is None else [],
        dtypes=[a.dtype],
        empty=prod(shape) * k == 0,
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
