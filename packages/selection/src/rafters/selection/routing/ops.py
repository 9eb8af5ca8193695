"""The public function, its registration with PyTorch, and its derivative."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.axes import Axes, batch_labels
from rafters.core.backend import AUTO, family_of
from rafters.core.operator import Operator
from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import guard_or_false
from rafters.selection.checks import as_count
from rafters.selection.routing import checks, dispatch, reference
from rafters.selection.routing.options import SCHEMA, Options
from rafters.selection.routing.problem import describe


class Routes(NamedTuple):
    weights: Tensor
    experts: Tensor


def route(
    logits: Tensor,
    k: int | Tensor,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_top: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    backend: str = AUTO,
) -> Routes:
    """Each token's k best experts, ranked as by `topk`, and their weights.

    Args:
        logits: `[..., experts]` in float32, float16 or bfloat16, with any strides.
        score: `"softmax"` over all experts, or `"sigmoid"`.
        bias: `[experts]`, added to the scores in float32. It only selects, and gets no gradient.
        groups: runs of experts, of equal length. Only the best `kept_groups` compete.
        group_top: a group ranks by the sum of so many of its best biased scores.
        normalize: whether the weights are divided by their sum. That needs no epsilon.
        scale: then multiplies them.
        backend: `"auto"`, `"cuda"`, `"triton"` or `"torch"`. One that cannot serve the input raises
            ValueError.

    Returns:
        The named tuple `(weights, experts)`, each `[..., k]` with the best first. The weights are
        the unbiased scores in float32 (float64 for float64), and the experts are int32.
    """
    if type(k) is not int:
        k = as_count("k", k)
    options = (k, score, groups, kept_groups, group_top, normalize, scale)
    return Routes(*ROUTE.call((logits, bias), options, backend))


def _fake(logits: Tensor, _: Tensor | None, k: int, *__: Any) -> tuple[Tensor, ...]:
    dtypes = accumulator_dtype(logits), torch.int32
    return tuple([logits.new_empty((*logits.shape[:-1], k), dtype=dtype) for dtype in dtypes])


def _axes(logits: Tensor, *_: Any) -> Axes:
    rows = [*batch_labels(logits.ndim - 1), None]
    return Axes([rows, [None]], [rows, rows])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.backend = inputs[2:-1], family_of(inputs[-1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    logits, experts = ctx.saved_tensors
    if grad is None or not ctx.needs_input_grad[0]:
        grad = None
    elif guard_or_false(experts.shape[-1] == 0):
        grad = torch.zeros_like(logits)
    else:
        grad = _BACKWARD.call((logits, experts, grad), ctx.options, ctx.backend)
    return grad, *[None] * (len(Options._fields) + 2)


_operator = partial(Operator, table=dispatch.TABLE, varying=["scale"])
ROUTE = _operator(
    "route",
    f"(Tensor logits, Tensor? bias, {SCHEMA}, str backend) -> (Tensor, Tensor)",
    check=checks.check_route,
    describe=partial(describe, ("logits", "bias")),
    fake=_fake,
    reference=reference.route,
    axes=_axes,
    setup_context=_save,
    backward=_backward,
)
ROUTE_OUT = _operator(
    "route_out",
    f"(Tensor logits, Tensor? bias, Tensor(b!) experts, Tensor(a!) out, {SCHEMA}, "
    "str backend) -> ()",
    check=checks.check_route_out,
    describe=partial(describe, ("logits", "bias", "experts", "weights")),
    fake=lambda *_: None,
    reference=reference.route_out,
)
_BACKWARD = _operator(
    "route_backward",
    f"(Tensor logits, Tensor experts, Tensor grad, {SCHEMA}, str backend) -> Tensor",
    check=checks.check_backward,
    describe=partial(describe, ("logits", "experts", "weights")),
    fake=lambda logits, *_: logits.new_empty(logits.shape),
    reference=reference.backward,
)
