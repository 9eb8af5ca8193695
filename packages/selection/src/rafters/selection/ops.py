"""The public functions, their registration with PyTorch, and the derivative of `topk`."""

from typing import Any

import torch
from torch import Tensor

from rafters.core.axes import Axes, all_but, batch_labels
from rafters.core.backend import AUTO
from rafters.core.operator import Operator
from rafters.selection import checks, dispatch, problem, reference


def topk(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    backend: str = AUTO,
) -> torch.return_types.topk:
    """The k best of each row, as `torch.topk` gives them, but with ties to the lowest index.

    Any NaN ranks above +inf, and -0 equals +0. The same input always gives the same bits.

    Args:
        x: float32, float16 or bfloat16, with any strides. float64 runs on the `"torch"` backend.
        k: from 0 to the length of `dim`.
        dim: the axis of the rows.
        largest: if False, the smallest win, and NaN comes last.
        sorted: whether the best comes first. Otherwise the indices ascend.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, `"torch"`), or one of
            `rafters.core.backends("topk")`. One that cannot serve the input raises ValueError.

    Returns:
        The named tuple `(values, indices)`: contiguous, with k in place of `dim`. The indices are
        int64. Gradients flow through the values.
    """
    return torch.return_types.topk(TOPK.call((x,), (k, dim, largest, sorted), backend))


def topk_indices(
    scores: Tensor,
    k: int,
    *,
    dim: int = -1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    sort_indices: bool = False,
    page_table: Tensor | None = None,
    page_size: int = 1,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """The columns of the k largest scores in a window of each row, ranked as in `topk`.

    Warning:
        Without `sort_indices`, the set of a row's indices repeats from call to call, but their
        order does not. That breaks activation checkpointing, which computes them twice.
        `torch.use_deterministic_algorithms(True)` turns sorting on.

    Args:
        scores: as `topk`'s `x`, with fewer than 2^31 columns.
        k: any count. A window that is shorter gives its columns, then -1.
        dim: the axis of the rows.
        starts: each window's first column. int32 or int64, broadcast to the shape of `scores`
            without `dim`, and clamped to the row.
        ends: the column after each window's last, likewise.
        sort_indices: whether the columns ascend, before any page mapping.
        page_table: int32. Its last axis lists a row's pages, and the others broadcast as `starts`
            does. Column c comes back as `page_table[..., c // page_size] * page_size +
            c % page_size`.
        page_size: the columns in a page.
        out: where to write the result. It may have any strides, and must overlap no input.
        backend: as for `topk`.

    Returns:
        int32, in the shape of `scores` without `dim`, then k.
    """
    tensors = (scores, starts, ends, page_table)
    return select(tensors, k, dim, sort_indices, page_size, out=out, backend=backend)


def select(
    tensors: tuple[Tensor | None, ...],
    k: int,
    dim: int,
    sort_indices: bool = False,
    page_size: int = 1,
    *,
    relative: bool = False,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """`topk_indices`. If `relative`, the ends and the results count from each window's start."""
    if sort_indices is False and torch.are_deterministic_algorithms_enabled():
        sort_indices = True
    options = (k, dim, sort_indices, page_size, relative)
    if out is None:
        return TOPK_INDICES.call(tensors, options, backend)  # type: ignore[no-any-return]
    TOPK_INDICES_OUT.call((*tensors, out), options, backend)
    return out


def _fake_topk(x: Tensor, k: int, dim: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = problem.topk_shape(x, k, dim)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _fake_indices(scores: Tensor, *rest: Any) -> Tensor:
    k, dim = rest[3:5]
    return scores.new_empty((*problem.batch_shape(scores, dim), k), dtype=torch.int32)


def _topk_axes(x: Tensor, k: int, dim: int, *_: Any) -> Axes:
    rows = all_but(dim, x.ndim)
    return Axes([rows], [rows, rows])


def _indices_axes(scores: Tensor, starts: Any, ends: Any, table: Any, *rest: Any) -> Axes:
    *out, _, dim, _, _, _ = rest
    bounds = [batch_labels(0 if x is None else x.ndim) for x in (starts, ends)]
    pages = [*batch_labels(0 if table is None else table.ndim - 1), None]
    result = [*batch_labels(scores.ndim - 1), None]
    return Axes([all_but(dim, scores.ndim), *bounds, pages, *[result for _ in out]], [result])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)
    ctx.shape, ctx.dim = inputs[0].shape, inputs[2]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is not None:
        grad = grad.new_zeros(ctx.shape).scatter_(ctx.dim, ctx.saved_tensors[0], grad)
    return grad, None, None, None, None, None


TOPK = Operator(
    "topk",
    "(Tensor x, SymInt k, int dim, bool largest, bool sorted, str backend) -> (Tensor, Tensor)",
    table=dispatch.TABLE,
    varying=["k"],
    check=checks.check_topk,
    describe=problem.describe_topk,
    fake=_fake_topk,
    reference=reference.topk,
    axes=_topk_axes,
    setup_context=_save,
    backward=_backward,
)

_INPUTS = "Tensor scores, Tensor? starts, Tensor? ends, Tensor? page_table"
_OPTIONS = "SymInt k, int dim, bool sort_indices, SymInt page_size, bool relative, str backend"

TOPK_INDICES = Operator(
    "topk_indices",
    f"({_INPUTS}, {_OPTIONS}) -> Tensor",
    table=dispatch.TABLE,
    varying=["k"],
    check=checks.check_indices,
    describe=problem.describe_indices,
    fake=_fake_indices,
    reference=reference.topk_indices,
    axes=_indices_axes,
    differentiable=False,
)
TOPK_INDICES_OUT = Operator(
    "topk_indices_out",
    f"({_INPUTS}, Tensor(a!) out, {_OPTIONS}) -> ()",
    table=dispatch.TABLE,
    varying=["k"],
    check=checks.check_indices_out,
    describe=problem.describe_indices_out,
    fake=lambda *_: None,
    reference=reference.topk_indices_out,
    axes=_indices_axes,
)
