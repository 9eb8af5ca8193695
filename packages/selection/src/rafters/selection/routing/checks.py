"""Argument checks. Each error names the argument, its value and what would work."""

from typing import Any

import torch
from torch import Tensor

from rafters.core.checks import (
    FLOAT_DTYPES,
    check_beside,
    checked_finite,
    checked_flag,
    checked_int,
    is_outside,
)
from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import guard_or_false
from rafters.selection.checks import check_logits
from rafters.selection.routing.options import Options

_LARGEST_SCALE = 2.0**127


def _count(name: str, value: Any, least: int, most: Any, what: str) -> int:
    if is_outside(count := checked_int(name, value), least, most):
        raise ValueError(f"{name}={count} is out of range; use {least} to {most}, {what}")
    return count


def check_route(logits: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    check_logits(logits, "experts")
    given, experts = Options(*rest), logits.shape[-1]
    if bias is not None:
        check_beside("bias", bias, (experts,), FLOAT_DTYPES, ("logits", logits))
    if given.score not in ("softmax", "sigmoid"):
        raise ValueError(f"score={given.score!r} is unknown; use 'softmax' or 'sigmoid'")
    groups = int(_count("groups", given.groups, 1, experts, "the number of experts"))
    if guard_or_false(experts % groups != 0):
        raise ValueError(f"groups={groups} does not divide the {experts} experts")
    kept = int(_count("kept_groups", given.kept_groups, 1, groups, "the number of groups"))
    size = experts // groups if kept < groups else 2**31  # otherwise no group is ranked
    group_top = int(_count("group_top", given.group_top, 1, size, "the experts of a group"))
    k = _count("k", given.k, 0, experts // groups * kept, "the experts that compete")
    if is_outside(scale := checked_finite("scale", given.scale), -_LARGEST_SCALE, _LARGEST_SCALE):
        raise ValueError(f"scale={given.scale!r} does not fit in float32")
    return (
        k,
        given.score,
        groups,
        kept,
        group_top,
        checked_flag("normalize", given.normalize),
        scale,
    )


def _check_results(logits: Tensor, k: int, **experts_and_weights: Tensor) -> None:
    dtypes = torch.int32, accumulator_dtype(logits)
    for (name, x), dtype in zip(experts_and_weights.items(), dtypes, strict=True):
        check_beside(name, x, (*logits.shape[:-1], k), [dtype], ("logits", logits))


def check_route_out(logits: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    experts, out, *options = rest
    checked = check_route(logits, bias, *options)
    _check_results(logits, checked[0], topk_ids=experts, topk_weights=out)
    return checked


def check_backward(logits: Tensor, experts: Tensor, grad: Tensor, *options: Any) -> tuple[Any, ...]:
    checked = check_route(logits, None, *options)
    _check_results(logits, checked[0], experts=experts, grad=grad)
    return checked
