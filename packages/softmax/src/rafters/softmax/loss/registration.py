"""The operators on logits, and their derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.core.operator import Operator, is_eager
from rafters.core.out import check_out, may_overlap_itself
from rafters.core.precision import accumulator_dtype
from rafters.softmax.loss import checks, dispatch, reference
from rafters.softmax.loss.options import SCHEMA, Kind, Options
from rafters.softmax.loss.problem import (
    BACKWARD_INPUTS,
    FORWARD_INPUTS,
    FUSED_INPUTS,
    Problem,
    describe,
    result_shapes,
)

_INPUTS = "Tensor logits, Tensor target, Tensor? weight"
_GRADS = "Tensor? total_weight, Tensor? grad, Tensor? grad_entropy, Tensor? grad_lse"
_operator = partial(Operator, table=dispatch.TABLE, varying=["temperature", "first_class"])


def _fake(kind: Kind, logits: Tensor, target: Tensor, _: Any, *options: Any) -> Any:
    shapes = result_shapes(kind, target.shape, Options(*options).reduction).values()
    found = [logits.new_empty(shape, dtype=accumulator_dtype(logits)) for shape in shapes]
    return found[0] if len(found) == 1 else tuple(found)


def _into_out(kind: Kind) -> Operator[Problem]:
    """A backward whose `out` may be the logits."""
    count = len(BACKWARD_INPUTS)

    def check(logits: Tensor, *rest: Any) -> Any:
        checked = checks.check_backward(kind, logits, *rest[: count - 1], *rest[count:])
        check_out(rest[count - 1], logits.shape, logits.dtype, logits.device)
        return checked

    def in_torch(*arguments: Any) -> None:
        arguments[count].copy_(
            reference.backward(kind, *arguments[:count], *arguments[count + 1 :])
        )

    return _operator(
        f"{kind}_backward_out",
        f"({_INPUTS}, Tensor statistics, {_GRADS}, Tensor(a!) out, {SCHEMA}, str backend) -> ()",
        check=check,
        describe=partial(describe, kind, (*BACKWARD_INPUTS, "out")),
        fake=lambda *_: None,
        reference=in_torch,
        in_place=True,
    )


def _fused_in_torch(logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> None:
    total_weight, losses, out = rest[:3]
    inputs, options = (logits, target, weight), Options(*rest[3:])._replace(reduction="none")
    found, rows, _ = reference.forward("cross_entropy", *inputs, *options)
    losses.copy_(found.flatten())
    grads = found.new_ones(()), None, None
    out.copy_(reference.backward("cross_entropy", *inputs, rows, total_weight, *grads, *options))


def _save(kind: Kind, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options, ctx.backend = inputs[3:-1], inputs[-1]
    if kind == "logit_statistics":
        saved = [output]
    else:
        saved = output[1 if kind == "cross_entropy" else 3 :]
        ctx.mark_non_differentiable(*saved)
    ctx.save_for_backward(*inputs[:3], *saved)
    ctx.set_materialize_grads(False)


def _backward(kind: Kind, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    logits, target, weight, rows, *totals = ctx.saved_tensors
    options = Options(*ctx.options)
    grads = grads[:3] if kind == "token_logprobs" else (grads[0], None, None)
    total_weight = totals[0] if options.reduction == "mean" else None
    tensors = (logits, target, weight, rows.detach(), total_weight, *grads)
    if all(grad is None for grad in grads):
        dlogits = None
    elif options.inplace_backward and _may_overwrite(logits, grads):
        dlogits = logits.detach()
        BACKWARD_OUT[kind].call((*tensors, dlogits), ctx.options, ctx.backend)
    else:
        dlogits = BACKWARD[kind].call(tensors, ctx.options, ctx.backend)
    return dlogits, *[None] * (len(options) + 3)


def _may_overwrite(logits: Tensor, grads: tuple[Tensor | None, ...]) -> bool:
    """A second derivative needs them, and a compiler plans its own memory."""
    is_plain = all(is_eager(logits, grad) for grad in grads)
    return is_plain and not torch.is_grad_enabled() and not may_overlap_itself(logits)


_RESULTS: dict[Kind, str] = {
    "cross_entropy": "(Tensor, Tensor, Tensor)",
    "token_logprobs": "(Tensor, Tensor, Tensor, Tensor)",
    "logit_statistics": "Tensor",
}
FORWARD = {
    kind: _operator(
        kind,
        f"({_INPUTS}, {SCHEMA}, str backend) -> {results}",
        check=partial(checks.check_forward, kind),
        describe=partial(describe, kind, FORWARD_INPUTS),
        fake=partial(_fake, kind),
        reference=partial(reference.forward, kind),
        setup_context=partial(_save, kind),
        backward=partial(_backward, kind),
    )
    for kind, results in _RESULTS.items()
}
BACKWARD = {
    kind: _operator(
        f"{kind}_backward",
        f"({_INPUTS}, Tensor statistics, {_GRADS}, {SCHEMA}, str backend) -> Tensor",
        check=partial(checks.check_backward, kind),
        describe=partial(describe, kind, BACKWARD_INPUTS),
        fake=lambda logits, *_: logits.new_empty(logits.shape),
        reference=partial(reference.backward, kind),
    )
    for kind in _RESULTS
}
BACKWARD_OUT = {kind: _into_out(kind) for kind in _RESULTS}
FUSED = _operator(
    "cross_entropy_fused_out",
    f"({_INPUTS}, Tensor total_weight, Tensor(b!) losses, Tensor(a!) out, {SCHEMA}, str backend) "
    "-> ()",
    check=checks.check_fused,
    describe=partial(describe, "cross_entropy", FUSED_INPUTS),
    fake=lambda *_: None,
    reference=_fused_in_torch,
    in_place=True,
)
"""Writes each row's loss, and the gradient of their sum over `total_weight`, from one read."""
