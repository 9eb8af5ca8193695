"""A mean whose forward writes the gradient, so that the logits are read once and need not be kept.

The backward has nothing to do if the upstream gradient is 1. Otherwise it scales the gradient,
which makes the step slower than two passes. A sum is nearly always divided afterwards, so it takes
those.
"""

from typing import Any

import torch
from torch import Tensor

from rafters.core.backend import AUTO
from rafters.core.inspection import planned_gpu
from rafters.core.operator import is_eager
from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import is_traced
from rafters.softmax.loss import checks, reference
from rafters.softmax.loss.cuda.launch import most_held_bytes
from rafters.softmax.loss.options import Options
from rafters.softmax.loss.registration import FUSED
from rafters.softmax.loss.rescale import rescaled

_LEAST_BYTES = 32 * 2**20  # fewer stay in L2, and the host's time counts for more


def is_faster(tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str) -> bool:
    """The arguments are unchecked. Under a compiler, the backward could not skip its pass. In
    float16 the gradient would underflow without the loss's scale."""
    logits, target, weight = tensors
    if not (isinstance(logits, Tensor) and logits.requires_grad and torch.is_grad_enabled()):
        return False
    if is_traced(logits) or not (
        logits.is_meta or (is_eager(logits, target) and is_eager(weight, None))
    ):
        return False
    if logits.nbytes < _LEAST_BYTES or logits.dtype not in (torch.bfloat16, torch.float32):
        return False
    gpu, row_bytes = planned_gpu(logits), logits.shape[-1] * logits.itemsize
    is_held = gpu is not None and logits.stride(-1) == 1 and row_bytes <= most_held_bytes(gpu)
    # With any other option, the second derivative would need the logits.
    is_plain = options == Options(ignore_index=options[0], reduction="mean")
    return is_held and is_plain and backend in (AUTO, "cuda", "cuda.rows")


def mean(tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str) -> Tensor:
    checked = Options(*checks.check_forward("cross_entropy", *tensors, *options))
    loss: Tensor = _Mean.apply(*tensors, checked, backend)[0]  # type: ignore[no-untyped-call]
    return loss


class _Mean(torch.autograd.Function):
    """The gradient is a result too, through which a second derivative comes back."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: Options,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        shares = reference.target_weights(target, weight, options, accumulator_dtype(logits))
        total, losses = shares.sum(), shares.new_empty(shares.numel())
        gradient = logits.new_empty(logits.shape)
        FUSED.call((logits, target, weight, total, losses, gradient), (*options,), backend)
        ctx.save_for_backward(gradient, target, shares, total)
        ctx.set_materialize_grads(False)
        ctx.backend = backend
        return losses.sum() / total, gradient

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, second: Tensor | None) -> tuple[Any, ...]:
        gradient, target, shares, total = ctx.saved_tensors
        terms = []
        if second is not None:
            share = torch.where(shares == 0, 0, shares / total)[..., None]
            terms.append(_hessian_product(gradient, target, share, second))
        if grad is not None:
            terms.append(rescaled(gradient, grad, ctx.backend))
        return sum(terms[1:], terms[0]) if terms else None, None, None, None, None


def _hessian_product(gradient: Tensor, target: Tensor, share: Tensor, vector: Tensor) -> Tensor:
    """A row's gradient is its `share` of the mean times its probabilities, less that share at the
    target. So the probabilities follow from it."""
    is_target = torch.arange(gradient.shape[-1], device=gradient.device) == target[..., None]
    weighted = gradient + is_target * share
    expected = (weighted * vector).sum(-1, keepdim=True) / torch.where(share == 0, 1, share)
    return (weighted * (vector - expected)).to(gradient.dtype)
