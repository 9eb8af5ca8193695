"""The operators `torch.ops.rafters.na{1,2,3}d_{qk,av}`, their backwards, and what joins them."""

from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from rafters.attention.unfused import checks, dispatch, problem, reference
from rafters.core.axes import Axes
from rafters.core.backend import family_of
from rafters.core.operator import Operator

_QK = "Tensor query, Tensor key, Tensor? rpb, Tensor? additional_keys"
_AV = "Tensor attn, Tensor value, Tensor? additional_values"
_WINDOW = "SymInt[] kernel_size, SymInt[] dilation, bool[] is_causal"


def _empty_like_each(*tensors: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors if x is not None]


def _flops(keys: Tensor, extra: Tensor | None, size: Any, products: int = 1) -> int:
    return 2 * products * prod(reference.scores_shape(keys, extra, size)) * keys.shape[-1]


def _axes(rank: int, *_: Any, has_bias: bool) -> Axes:
    grid = [None] * rank
    tokens, bias = ["batch", "heads", *grid, None], [["heads", *grid]] if has_bias else []
    return Axes([tokens, tokens, *bias, ["batch", "heads", None, None]], [tokens])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, size, dilation, causal, backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.options, ctx.family = (tuple(size), tuple(dilation), tuple(causal)), family_of(backend)


def _qk_backward(operator: Operator[Any], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, rpb, extra = ctx.saved_tensors
    needs_drpb = rpb is not None and ctx.needs_input_grad[2]
    dq, dk, *rest = operator.call((q, k, rpb, extra, grad), (*ctx.options, needs_drpb), ctx.family)
    drpb = rest.pop() if needs_drpb else None
    return (dq, dk, drpb, *(rest or [None]), *[None] * 4)


def _av_backward(operator: Operator[Any], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    dattn, dv, *rest = operator.call((*ctx.saved_tensors, grad), ctx.options, ctx.family)
    return (dattn, dv, *(rest or [None]), *[None] * 4)


def _operator(
    rank: int, name: str, schema: str, inputs: tuple[str, ...], check: Any, **rest: Any
) -> Operator[problem.Problem]:
    return Operator(
        f"na{rank}d_{name}",
        schema,
        table=dispatch.table(name),
        check=partial(check, rank),
        describe=partial(problem.describe, inputs),
        reference=getattr(reference, name),
        **rest,
    )


def _register_qk(rank: int) -> tuple[Operator[Any], Operator[Any]]:
    gradient = _operator(
        rank,
        "qk_backward",
        f"({_QK}, Tensor grad, {_WINDOW}, bool needs_drpb, str backend) -> Tensor[]",
        problem.QK_BACKWARD_INPUTS,
        checks.check_qk_backward,
        flops=lambda q, k, rpb, extra, grad, size, *_: _flops(k, extra, size, products=2),
        fake=lambda q, k, rpb, extra, *rest: _empty_like_each(
            q, k, extra, rpb if rest[-1] else None
        ),
    )
    forward = _operator(
        rank,
        "qk",
        f"({_QK}, {_WINDOW}, str backend) -> Tensor",
        problem.QK_INPUTS,
        checks.check_qk,
        flops=lambda q, k, rpb, extra, size, *_: _flops(k, extra, size),
        fake=lambda q, k, rpb, extra, size, *_: q.new_empty(reference.scores_shape(k, extra, size)),
        axes=partial(_axes, rank, has_bias=True),
        setup_context=_save,
        backward=partial(_qk_backward, gradient),
    )
    return forward, gradient


def _register_av(rank: int) -> tuple[Operator[Any], Operator[Any]]:
    gradient = _operator(
        rank,
        "av_backward",
        f"({_AV}, Tensor grad, {_WINDOW}, str backend) -> Tensor[]",
        problem.AV_BACKWARD_INPUTS,
        checks.check_av_backward,
        flops=lambda attn, v, extra, grad, size, *_: _flops(v, extra, size, products=2),
        fake=lambda *arguments: _empty_like_each(*arguments[:3]),
    )
    forward = _operator(
        rank,
        "av",
        f"({_AV}, {_WINDOW}, str backend) -> Tensor",
        problem.AV_INPUTS,
        checks.check_av,
        flops=lambda attn, v, extra, size, *_: _flops(v, extra, size),
        fake=lambda attn, v, *_: v.new_empty(v.shape),
        axes=partial(_axes, rank, has_bias=False),
        setup_context=_save,
        backward=partial(_av_backward, gradient),
    )
    return forward, gradient


QK, QK_BACKWARD, AV, AV_BACKWARD = {}, {}, {}, {}
for _rank in (1, 2, 3):
    QK[_rank], QK_BACKWARD[_rank] = _register_qk(_rank)
    AV[_rank], AV_BACKWARD[_rank] = _register_av(_rank)
