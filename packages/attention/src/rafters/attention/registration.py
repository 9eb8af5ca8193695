"""The operators `torch.ops.rafters.na{1,2,3}d`, their backwards, and what joins the two.

Exported programs hold those schemas, so `wrap` is the last option of `na{1,2,3}d_wrapped` instead.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from rafters.attention import checks, dispatch, reference
from rafters.attention.problem import BACKWARD_INPUTS, FORWARD_INPUTS, dense_strides, describe
from rafters.attention.sharding import call_with_halos
from rafters.attention.window import count_pairs
from rafters.core.axes import Axes
from rafters.core.operator import Operator
from rafters.core.tracing import guard_or_false

_TENSORS = (
    "Tensor query, Tensor key, Tensor value, Tensor? rpb, Tensor? key_mask, "
    "Tensor? additional_keys, Tensor? additional_values"
)
_WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] dilation, bool[] is_causal, float? scale"


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, _, v, *_, heads_first = arguments[: len(FORWARD_INPUTS) + 6]
    return reference.empty_results(q, v, heads_first)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    q, k, v, rpb, _, extra_k, extra_v, *_, heads_first, needs_drpb = arguments[
        : len(BACKWARD_INPUTS) + 7
    ]
    return [
        x.new_empty_strided(x.shape, dense_strides(x.shape, first))
        for x, first in zip((q, k, v), heads_first, strict=True)
    ] + [
        x.new_empty(x.shape)
        for x in (rpb if needs_drpb else None, extra_k, extra_v)
        if x is not None
    ]


def _flops(inputs: Sequence[str], *arguments: Any) -> int:
    """Of the forward. Like PyTorch's count for dense attention, it includes the masked keys."""
    q, _, v, _, _, extra_k = arguments[:6]
    (batches, *grid, heads, dim), (size, _, dilation) = q.shape, arguments[len(inputs) :][:3]
    pairs = prod(map(count_pairs, grid, size, dilation))
    pairs += 0 if extra_k is None else prod(grid) * extra_k.shape[1]
    return 2 * (dim + v.shape[-1]) * batches * heads * pairs  # type: ignore[no-any-return]


def _axes(q: Tensor, *_: Any) -> Axes:
    grid = [f"grid {axis}" for axis in range(q.ndim - 3)]
    tokens, extra = ["batch", *grid, "heads", None], ["batch", None, "heads", None]
    inputs = [tokens, tokens, tokens, ["heads", *[None] * len(grid)], tokens[:-2], extra, extra]
    return Axes(inputs, [tokens, tokens[:-1]], grid)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    count = len(FORWARD_INPUTS)
    ctx.save_for_backward(*inputs[:count], *output)
    ctx.set_materialize_grads(False)
    window, (scale, _, *wrap, backend) = inputs[count : count + 4], inputs[count + 4 :]
    ctx.options, ctx.wrap = (*map(tuple, window), scale), tuple(map(tuple, wrap))
    ctx.backend = backend  # even a kernel's full name, as each rounds its logits in its own way


def _is_heads_first(x: Tensor) -> bool:
    """A gradient in its leaf's order is stored without a copy."""
    return guard_or_false(x.stride(-2) > x.stride(1))


def _backward(
    operator: Operator[Any], ctx: Any, grad: Tensor | None, grad_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    if grad is None:
        grad = out.new_zeros(()).expand(out.shape)
    needs_drpb = inputs[3] is not None and ctx.needs_input_grad[3]
    options = (*ctx.options, tuple(map(_is_heads_first, inputs[:3])), needs_drpb, *ctx.wrap)
    dq, dk, dv, *rest = operator.call((*inputs, out, lse, grad, grad_lse), options, ctx.backend)
    drpb = rest.pop(0) if needs_drpb else None
    return (dq, dk, dv, drpb, None, *(rest or (None, None)), *[None] * (7 + len(ctx.wrap)))


def _register(rank: int, wrapped: bool) -> tuple[Operator[Any], Operator[Any]]:
    name, last = f"na{rank}d" + "_wrapped" * wrapped, "bool[] wrap, " * wrapped + "str backend"
    gradient = Operator(
        f"{name}_backward",
        f"({_TENSORS}, Tensor out, Tensor lse, Tensor grad, Tensor? grad_lse, {_WINDOW}, "
        f"bool[] heads_first, bool needs_drpb, {last}) -> Tensor[]",
        table=dispatch.BACKWARD,
        check=partial(checks.check_backward, rank),
        describe=partial(describe, BACKWARD_INPUTS),
        varying=["scale"],
        fake=_fake_backward,
        reference=reference.backward,
        flops=lambda *arguments: _flops(BACKWARD_INPUTS, *arguments) * 5 // 2,
    )
    forward = Operator(
        name,
        f"({_TENSORS}, {_WINDOW}, bool heads_first, {last}) -> (Tensor, Tensor)",
        table=dispatch.FORWARD,
        check=partial(checks.check_forward, rank),
        describe=partial(describe, FORWARD_INPUTS),
        varying=["scale"],
        fake=_fake_forward,
        reference=reference.forward,
        flops=partial(_flops, FORWARD_INPUTS),
        axes=_axes,
        with_halos=call_with_halos,
        setup_context=_save,
        backward=partial(_backward, gradient),
    )
    return forward, gradient


_PAIRS = {rank: _register(rank, wrapped=False) for rank in (1, 2, 3)}
FORWARD = {rank: forward for rank, (forward, _) in _PAIRS.items()}
BACKWARD = {rank: gradient for rank, (_, gradient) in _PAIRS.items()}
WRAPPED = {rank: _register(rank, wrapped=True)[0] for rank in _PAIRS}
