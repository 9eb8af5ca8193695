"""The `"torch"` backend, and the definition, in plain differentiable PyTorch."""

from typing import Any

import torch
from torch import Tensor

from rafters.core.autocast import without_autocast
from rafters.core.precision import accumulator_dtype
from rafters.selection.reference import winners
from rafters.selection.routing.options import Options


def _experts(x: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    scores = x.sigmoid() if options.is_sigmoid else x.softmax(-1)
    if bias is None:  # logits rank as their scores would without rounding
        values = torch.where(scores.isnan(), scores, x)
    else:
        values = scores = scores + bias.detach().to(x.dtype)
    if options.kept_groups == options.groups:
        return winners(values, options.k, largest=True, by_score=True)
    size = x.shape[-1] // options.groups
    grouped = (values if options.group_top == 1 else scores).unflatten(-1, (options.groups, size))
    best = grouped.gather(-1, winners(grouped, options.group_top, largest=True, by_score=True))
    kept = winners(best.sum(-1), options.kept_groups, largest=True)
    competing = (kept[..., None] * size + torch.arange(size, device=x.device)).flatten(-2)
    places = winners(values.gather(-1, competing), options.k, largest=True, by_score=True)
    return competing.gather(-1, places)


def _weights(x: Tensor, experts: Tensor, options: Options) -> Tensor:
    """Before the scale."""
    chosen = x.gather(-1, experts.long())
    if options.is_sigmoid:
        logs = torch.nn.functional.logsigmoid(chosen)
        return logs.softmax(-1) if options.normalize else chosen.sigmoid()
    scores = x.softmax(-1).gather(-1, experts.long())
    return (
        torch.where(scores.isnan(), torch.nan, chosen.softmax(-1)) if options.normalize else scores
    )


def route(logits: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    x, options = logits.to(accumulator_dtype(logits)), Options(*rest)
    with without_autocast(x):
        experts = _experts(x.detach(), bias, options)
        weights = _weights(x, experts, options) * options.scale
    return weights.contiguous(), experts.int().contiguous()


def route_out(
    logits: Tensor, bias: Tensor | None, experts: Tensor, out: Tensor, *rest: Any
) -> None:
    for target, found in zip((out, experts), route(logits, bias, *rest), strict=True):
        target.copy_(found)


def backward(logits: Tensor, experts: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    x, options = logits.to(accumulator_dtype(logits)), Options(*rest)
    weights = _weights(x, experts, options)
    of_logs = grad * options.scale * weights  # the gradient of the winners' log scores
    dot = of_logs.sum(-1, keepdim=True)
    if options.normalize:
        of_logs = of_logs - weights * dot
    if options.is_sigmoid:
        of_logs = of_logs * (-x.gather(-1, experts.long())).sigmoid()
    dx = torch.zeros_like(x).scatter(-1, experts.long(), of_logs)
    if not (options.normalize or options.is_sigmoid):
        dx = dx - x.softmax(-1) * dot
    return dx.to(logits.dtype).contiguous()
