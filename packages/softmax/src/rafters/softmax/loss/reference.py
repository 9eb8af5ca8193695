"""The definition, in plain differentiable PyTorch.

Every result follows from five statistics of a row. With z its capped logits, w the class weights
and d = (z - row_max) / temperature, they are:

    row_max       max z, which counts as a constant in every derivative
    row_sum       sum exp(d)
    target_logit  z at the target, or 0 if no column is the target
    moment        sum w d with label smoothing; otherwise sum exp(d) d, for the entropy
    weight_sum    sum w with label smoothing

Those of several parts of a row merge into the row's. So the classes can be taken a block at a time,
or lie on several GPUs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import guard_or_false
from rafters.softmax.loss.options import STATISTICS, Kind, Options


def is_counted(target: Tensor, options: Options) -> Tensor:
    return target.long() != options.ignore_index


def _shifted(z: Tensor, row_max: Tensor, options: Options) -> Tensor:
    """In halves, so that the difference cannot overflow."""
    return (z * 0.5 - row_max * 0.5) * (2 / options.temperature)


def _capped(logits: Tensor, target: Tensor, options: Options) -> Tensor:
    """An ignored row becomes zeros."""
    z = torch.where(is_counted(target, options)[..., None], logits.to(accumulator_dtype(logits)), 0)
    return z if options.softcap is None else options.softcap * torch.tanh(z / options.softcap)


def _class_weights(z: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    if weight is None:
        return z.new_ones(z.shape[-1])
    return weight.narrow(0, options.first_class, z.shape[-1]).to(z.dtype)


def statistics(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    row_max: Tensor | None = None,
    kind: Kind = "logit_statistics",
) -> Tensor:
    """Along a new last axis. A given `row_max` takes the place of the rows' own."""
    z, classes = _capped(logits, target, options), logits.shape[-1]
    lowest = torch.finfo(z.dtype).min
    if guard_or_false(classes == 0):
        zero = z.sum(-1)
        return torch.stack([zero + lowest, *[zero] * (STATISTICS - 1)], -1)
    if row_max is None:
        row_max = z.detach().amax(-1).clamp(min=lowest)
    d = _shifted(z, row_max[..., None], options)
    exps, column = d.exp(), target.long() - options.first_class
    found = z.gather(-1, column.clamp(0, classes - 1)[..., None])[..., 0]
    target_logit = torch.where((column >= 0) & (column < classes), found, 0)
    if options.label_smoothing:
        w = _class_weights(z, weight, options)
        moment, weight_sum = (w * d).sum(-1), w.sum().expand_as(row_max)
    elif kind == "cross_entropy":  # which needs no entropy
        moment = weight_sum = torch.zeros_like(row_max)
    else:
        moment = (exps * torch.where(exps == 0, 0, d)).sum(-1)
        weight_sum = torch.zeros_like(row_max)
    return torch.stack([row_max, exps.sum(-1), target_logit, moment, weight_sum], -1)


def merged(parts: Tensor, options: Options) -> Tensor:
    """The statistics of whole rows, from those of their parts along the first axis."""
    part_max, row_sum, target_logit, moment, weight_sum = parts.unbind(-1)
    row_max = part_max.detach().amax(0)
    shift = _shifted(part_max.detach(), row_max, options)
    factor = shift.exp()
    if options.label_smoothing:
        moment = moment + weight_sum.detach() * torch.where(weight_sum == 0, 0, shift)
    else:
        moment = factor * (moment + row_sum * torch.where(factor == 0, 0, shift))
    sums = torch.stack([factor * row_sum, target_logit, moment, weight_sum], -1).sum(0)
    return torch.cat([row_max[..., None], sums], -1)


def target_weights(
    target: Tensor, weight: Tensor | None, options: Options, dtype: torch.dtype
) -> Tensor:
    """What each row adds to the denominator of a mean."""
    if weight is None:
        return is_counted(target, options).to(dtype)
    index = target.long().clamp(0, weight.shape[0] - 1)
    own = weight.index_select(0, index.flatten()).view(target.shape).to(dtype)
    return torch.where(is_counted(target, options), torch.where(index == target, own, 1), 0)


def _unpacked(rows: Tensor, target: Tensor, classes: int, options: Options) -> tuple[Tensor, ...]:
    """Whole rows' statistics. They are harmless in an ignored row, and a target that is no class
    makes `row_sum` NaN."""
    counted = is_counted(target, options)
    row_max, row_sum, *rest = torch.where(counted[..., None], rows, 1).unbind(-1)
    is_wrong = counted & ((target < 0) | (target >= classes))
    return (
        row_max.detach(),
        row_sum * torch.ones_like(row_sum).masked_fill(is_wrong, torch.nan),
        *rest,
    )


def row_results(
    kind: Kind, rows: Tensor, target: Tensor, weight: Tensor | None, classes: int, options: Options
) -> tuple[Tensor, ...]:
    """From the statistics of whole rows: each one's loss, or its logprob, entropy and lse."""
    row_max, row_sum, target_logit, moment, weight_sum = _unpacked(rows, target, classes, options)
    log_sum = row_sum.log()
    logprob = _shifted(target_logit, row_max, options) - log_sum
    lse = row_max / options.temperature + log_sum
    if kind == "token_logprobs":
        found = [logprob, log_sum - moment / row_sum, lse]
    else:
        smoothing = options.label_smoothing
        loss = (smoothing - 1) * target_weights(target, weight, options, rows.dtype) * logprob
        if smoothing:
            loss = loss + smoothing / classes * (weight_sum.detach() * log_sum - moment)
        found = [loss + options.z_loss * lse * lse if options.z_loss else loss]
    return tuple([torch.where(is_counted(target, options), x, 0).contiguous() for x in found])


def reduced(
    losses: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """The loss, and the denominator of a mean. Without a reduction, that is empty."""
    if options.reduction == "none":
        return losses, losses.new_empty(0)
    total_weight = target_weights(target, weight, options, losses.dtype).sum()
    return losses.sum() / (total_weight if options.reduction == "mean" else 1), total_weight


def forward(kind: Kind, logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """What the operator returns: its results, then what its backward needs."""
    options = Options(*rest)
    rows = statistics(logits, target, weight, options, kind=kind)
    if kind == "logit_statistics":
        return rows
    found = row_results(kind, rows, target, weight, logits.shape[-1], options)
    if kind == "token_logprobs":
        return *found, rows.detach()
    loss, total_weight = reduced(found[0], target, weight, options)
    return loss, rows.detach(), total_weight


def statistics_gradient(
    kind: Kind,
    rows: Tensor,
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    options: Options,
    grads: Sequence[Tensor | None],
) -> Tensor:
    """From the gradients of the `row_results`. None stands for zeros."""
    row_max, row_sum, _, moment, weight_sum = _unpacked(rows, target, classes, options)
    zero = torch.zeros_like(row_max)
    grad, *rest = [zero if x is None else x + zero for x in grads]
    if kind == "token_logprobs":
        of_logprob, of_moment = grad, -rest[0] / row_sum
        of_log_sum = rest[0] + rest[1] - grad - of_moment * moment
    else:
        smoothing = options.label_smoothing
        of_logprob = (smoothing - 1) * target_weights(target, weight, options, rows.dtype) * grad
        of_moment = -smoothing / classes * grad
        of_log_sum = -of_logprob - of_moment * weight_sum
        if options.z_loss:
            lse = row_max / options.temperature + row_sum.log()
            of_log_sum = of_log_sum + 2 * options.z_loss * lse * grad
    of_target = of_logprob / options.temperature
    return torch.stack([zero, of_log_sum / row_sum, of_target, of_moment, zero], -1)


def backward(
    kind: Kind,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rows: Tensor,
    total_weight: Tensor | None,
    *rest: Any,
) -> Tensor:
    """The logits' gradient."""
    (grad, *others), options, classes = rest[:3], Options(*rest[3:]), logits.shape[-1]
    row_max = rows[..., 0].detach()
    if kind != "logit_statistics":
        if torch.is_grad_enabled():  # for a second derivative
            rows = statistics(logits, target, weight, options, row_max)
        grads = [grad if total_weight is None else grad / total_weight, *others]
        grad = statistics_gradient(kind, rows, target, weight, classes, options, grads)
    _, of_sum, of_target, of_moment, _ = grad[..., None].unbind(-2)
    z = _capped(logits, target, options)
    d = _shifted(z, row_max[..., None], options)
    exps = d.exp()
    if options.label_smoothing:
        dz = exps * of_sum + of_moment * _class_weights(z, weight, options)
    else:
        dz = exps * (of_sum + of_moment + of_moment * torch.where(exps == 0, 0, d))
    columns = torch.arange(classes, device=z.device) + options.first_class
    dz = dz / options.temperature + torch.where(columns == target[..., None], of_target, 0)
    if options.softcap is not None:
        dz = dz * (1 - (z / options.softcap) ** 2)
    return torch.where(is_counted(target, options)[..., None], dz, 0).to(logits.dtype).contiguous()
