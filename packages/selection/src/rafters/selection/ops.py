"""The public functions, their registration with PyTorch, and the derivative of `topk`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.core.axes import Axes, all_but, batch_labels
from rafters.core.backend import AUTO
from rafters.core.operator import Operator
from rafters.selection import checks, dispatch, problem, reference


def topk(
    x: Tensor,
    k: int | Tensor,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    backend: str = AUTO,
) -> torch.return_types.topk:
    """The k best of each row, as `torch.topk` gives them, but with ties to the lowest index.

    Any NaN ranks above +inf, and -0 equals +0. The same input always gives the same bits.

    Args:
        x: float32, float16 or bfloat16, with any strides. Integers run on the `"triton"` backend
            or on `"torch"`, and float64 on the latter.
        k: from 0 to the length of `dim`. It may be a 0-d integer tensor, which is read on the host.
        dim: the axis of the rows.
        largest: if False, the smallest win, and NaN comes last.
        sorted: whether the best comes first. Otherwise the indices ascend.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, `"torch"`), or one of
            `rafters.core.backends("topk")`. One that cannot serve the input raises ValueError.

    Returns:
        The named tuple `(values, indices)`: contiguous, with k in place of `dim`. The indices are
        int64. Gradients flow through the values.
    """
    if type(k) is not int:
        k = checks.as_count("k", k)
    return torch.return_types.topk(TOPK.call((x,), (k, dim, largest, sorted), backend))


def topk_indices(
    scores: Tensor,
    k: int | Tensor,
    *,
    dim: int = -1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    sort_indices: bool = False,
    page_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    relative: bool = False,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """The columns of the k largest scores in a window of each row, ranked as in `topk`.

    Warning:
        Without `sort_indices`, the set of a row's indices repeats from call to call, but their
        order does not. That breaks activation checkpointing, which computes them twice.
        `torch.use_deterministic_algorithms(True)` turns sorting on.

    Args:
        scores: as `topk`'s `x`, but floats, and with fewer than 2^31 columns.
        k: any count, as an int or a tensor. A window that is shorter gives its columns, then -1.
        dim: the axis of the rows.
        starts: each window's first column. int32 or int64, broadcast to the shape of `scores`
            without `dim`, and clamped to the row.
        ends: the column after each window's last, likewise.
        sort_indices: whether the columns ascend, before any page mapping.
        page_table: int32. Its last axis lists a row's pages, and the others broadcast as `starts`
            does. Column c comes back as `page_table[..., c // page_size] * page_size +
            c % page_size`. With `ends`, it may be shorter than the row, and cuts a window to it.
        page_size: the columns in a page.
        table_rows: for each row, which row of a 2-D `page_table` it uses. int32 or int64, broadcast
            as `starts` is. A row whose entry is out of range gives only -1.
        relative: whether columns count from the window's start, before any page mapping. `ends`
            still count from column 0.
        out: where to write the result. It may have any strides, and must overlap no input.
        backend: as for `topk`.

    Returns:
        int32, in the shape of `scores` without `dim`, then k.
    """
    tensors = (scores, starts, ends, page_table, table_rows, None)
    return select(tensors, k, dim, sort_indices, page_size, relative, out=out, backend=backend)


def select(
    tensors: tuple[Tensor | None, ...],
    k: int | Tensor,
    dim: int,
    sort_indices: bool = False,
    page_size: int = 1,
    relative: bool = False,
    *,
    lengths: bool = False,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """`topk_indices` of the tensors that `problem.INPUTS` names. `offsets` are added to each row's
    results. If `lengths`, the ends count from each window's start."""
    if sort_indices is False and torch.are_deterministic_algorithms_enabled():
        sort_indices = True
    if type(k) is not int:
        k = checks.as_count("k", k)
    options: tuple[Any, ...] = (k, dim, sort_indices, page_size, relative)
    if tensors[4] is None and tensors[5] is None and relative is lengths:
        tensors, operator, with_out = tensors[:4], TOPK_INDICES, TOPK_INDICES_OUT
    else:
        options, operator, with_out = (*options, lengths), TOPK_MAPPED, TOPK_MAPPED_OUT
    if out is None:
        return operator.call(tensors, options, backend)  # type: ignore[no-any-return]
    with_out.call((*tensors, out), options, backend)
    return out


def _fake_topk(x: Tensor, k: int, dim: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = problem.topk_shape(x, k, dim)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _fake_indices(scores: Tensor, *rest: Any) -> Tensor:
    k, dim = rest[-6:-4]
    return scores.new_empty((*problem.batch_shape(scores, dim), k), dtype=torch.int32)


def _topk_axes(x: Tensor, k: int, dim: int, *_: Any) -> Axes:
    rows = all_but(dim, x.ndim)
    return Axes([rows], [rows, rows])


def _indices_axes(scores: Tensor, *rest: Any) -> Axes:
    starts, ends, table, table_rows, offsets, *out, _, dim, _, _, _, _ = rest
    per_row = [batch_labels(getattr(x, "ndim", 0)) for x in (starts, ends, table_rows, offsets)]
    tables = batch_labels(getattr(table, "ndim", 1) - 1) if table_rows is None else [None]
    result = [*batch_labels(scores.ndim - 1), None]
    inputs = [all_but(dim, scores.ndim), *per_row[:2], [*tables, None], *per_row[2:]]
    return Axes([*inputs, *[result for _ in out]], [result])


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
_OPTIONS = "SymInt k, int dim, bool sort_indices, SymInt page_size, bool relative"


def _callbacks(*, out: bool) -> dict[str, Any]:
    return {
        "check": checks.check_indices_out if out else checks.check_indices,
        "describe": problem.describe_indices_out if out else problem.describe_indices,
        "fake": (lambda *_: None) if out else _fake_indices,
        "reference": reference.topk_indices_out if out else reference.topk_indices,
        "axes": _indices_axes,
    }


def _without_mapping(callbacks: dict[str, Any]) -> dict[str, Any]:
    """For the schemas without `table_rows` and `offsets`, whose `relative` is `lengths` too."""

    def call(name: str, *arguments: Any) -> Any:
        return callbacks[name](*arguments[:4], None, None, *arguments[4:], arguments[-1])

    def describe(*arguments: Any) -> problem.Problem:
        full: problem.Problem = call("describe", *arguments)
        return replace(full, inputs=(*full.inputs[:4], *full.inputs[6:]))

    def axes(*arguments: Any) -> Axes:
        inputs, results, _ = call("axes", *arguments)
        return Axes((*inputs[:4], *inputs[6:]), results)

    return {
        "check": lambda *arguments: call("check", *arguments)[:-1],
        "describe": describe,
        "fake": partial(call, "fake"),
        "reference": partial(call, "reference"),
        "axes": axes,
    }


def _register_indices(*, mapped: bool, out: bool) -> Operator[problem.Problem]:
    tensors = _INPUTS + ", Tensor? table_rows, Tensor? offsets" * mapped + ", Tensor(a!) out" * out
    options, result = _OPTIONS + ", bool lengths" * mapped, "()" if out else "Tensor"
    return Operator(
        "topk_indices" + "_mapped" * mapped + "_out" * out,
        f"({tensors}, {options}, str backend) -> {result}",
        table=dispatch.TABLE,
        varying=["k"],
        differentiable=False,
        **(_callbacks(out=out) if mapped else _without_mapping(_callbacks(out=out))),
    )


TOPK_INDICES = _register_indices(mapped=False, out=False)
TOPK_INDICES_OUT = _register_indices(mapped=False, out=True)
TOPK_MAPPED = _register_indices(mapped=True, out=False)
TOPK_MAPPED_OUT = _register_indices(mapped=True, out=True)
