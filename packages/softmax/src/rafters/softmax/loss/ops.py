"""The public functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rafters.core.autocast import cast_down
from rafters.core.backend import AUTO
from rafters.core.operator import is_distributed
from rafters.core.out import check_no_gradient
from rafters.core.torch_private import is_transformed
from rafters.core.tracing import is_exported, is_jit_tracing
from rafters.softmax.loss import checks, one_pass, reference, registration
from rafters.softmax.loss.linear import registration as linear
from rafters.softmax.loss.options import Kind, Options

_CONSTANT = "class weights get none"


class TokenLogprobs(NamedTuple):
    logprob: Tensor
    entropy: Tensor
    lse: Tensor


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """`F.cross_entropy` over the last axis, in float32 (float64 for float64).

    The forward of a large mean also writes its gradient, so evaluate under `torch.no_grad()`. If
    you divide the loss before its backward, `reduction="sum"` is faster.

    Args:
        logits: `[..., classes]` in float32, float16 or bfloat16, with any strides.
        target: `[...]` in int64 or int32. One that is no class, nor ignored, makes its row NaN.
        weight: `[classes]`, as in PyTorch. So are `reduction` and `label_smoothing`.
        ignore_index: a row with this target gives 0 and no gradient, whatever it holds.
        z_loss: adds this times `lse ** 2` to each counted row, without its class weight.
        softcap: makes the logits `softcap * tanh(logits / softcap)`.
        inplace_backward: lets the backward put the gradient in the logits' memory.
        backend: `"auto"`, `"cuda"`, `"triton"` or `"torch"`. One that cannot serve the input raises
            ValueError.
    """
    check_no_gradient(_CONSTANT, weight=weight)
    options = (ignore_index, reduction, label_smoothing, z_loss, 1.0, softcap, 0, inplace_backward)
    tensors = logits, target, weight
    if one_pass.is_faster(tensors, options, backend):
        return one_pass.mean(tensors, options, backend)
    return _from_logits("cross_entropy", tensors, options, backend)[0]


def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    backend: str = AUTO,
) -> TokenLogprobs:
    """Of `softmax(logits / temperature)`: each token's log-probability, the entropy and the
    log-sum-exp, from one read. All three are differentiable.

    `softcap` comes before the temperature. The other arguments are those of `cross_entropy`.
    """
    options = (ignore_index, "none", 0.0, 0.0, temperature, softcap, 0, inplace_backward)
    return TokenLogprobs(*_from_logits("token_logprobs", (logits, tokens, None), options, backend))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    backend: str = AUTO,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T + bias`, which is held only a piece at a time.

    `x` is `[..., features]` and `weight` is `[classes, features]`, in one dtype. `class_weight` is
    the `weight` of `cross_entropy`. For a sum or a mean, the forward also computes the gradients
    that are required, so evaluate under `torch.no_grad()`.
    """
    check_no_gradient(_CONSTANT, class_weight=class_weight)
    x, weight, bias = cast_down(x, weight, bias)
    options = (ignore_index, reduction, label_smoothing, z_loss, 1.0, softcap, 0, False)
    tensors = x, weight, target, bias, class_weight
    return _from_layer("cross_entropy", tensors, options, backend)[0]


def linear_token_logprobs(
    x: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: str = AUTO,
) -> TokenLogprobs:
    """`token_logprobs` of `x @ weight.T + bias`, which is held only a piece at a time."""
    x, weight, bias = cast_down(x, weight, bias)
    tensors = x, weight, tokens, bias, None
    options = (ignore_index, "none", 0.0, 0.0, temperature, softcap, 0, False)
    return TokenLogprobs(*_from_layer("token_logprobs", tensors, options, backend))


def _from_logits(
    kind: Kind, tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str
) -> tuple[Tensor, ...]:
    if any(map(is_distributed, tensors)):
        checked = checks.check_forward(kind, *tensors, *options)
        statistics = registration.FORWARD["logit_statistics"]
        return _sharded(kind, _from_logits, statistics, tensors, checked, backend)
    found: tuple[Tensor, ...] = registration.FORWARD[kind].call(tensors, options, backend)
    return found[: 3 if kind == "token_logprobs" else 1]


def _from_layer(
    kind: Kind, tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str
) -> tuple[Tensor, ...]:
    _, weight, target, _, class_weight = tensors
    options = checks.check_linear(kind, *tensors, *options)
    checks.check_whole("weight", weight.shape[0], "class_weight", class_weight)
    if any(map(is_distributed, tensors)):
        return _sharded(kind, _from_layer, linear.FORWARD[kind], tensors, options, backend)
    needs = linear.needed([x is not None and x.requires_grad for x in tensors])
    checked = Options(*options)
    if any(needs) and _has_early_gradients(weight, checked):
        return linear.FUSED.call(tensors, (*options, needs), backend)[:1]  # type: ignore[no-any-return]
    rows = linear.FORWARD[kind].call(tensors, options, backend)
    found = reference.row_results(kind, rows, target, class_weight, weight.shape[0], checked)
    if kind == "token_logprobs":
        return found
    return reference.reduced(found[0], target, class_weight, checked)[:1]


def _has_early_gradients(weight: Tensor, options: Options) -> bool:
    """Whether the forward may compute them. In float16 they would underflow without the loss's
    scale, which only the backward knows. A saved program cannot know which will be required."""
    if options.reduction == "none" or weight.dtype == torch.float16 or not torch.is_grad_enabled():
        return False
    return not (is_exported() or is_jit_tracing() or is_transformed())


def _sharded(*arguments: Any) -> tuple[Tensor, ...]:
    from rafters.softmax.loss import sharding  # importing DTensor takes a second

    return sharding.call(*arguments)
