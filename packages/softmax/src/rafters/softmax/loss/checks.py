"""Argument checks. Each returns the options in the schema's types."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.core.checks import (
    check_beside,
    check_device,
    check_tensor,
    checked_between,
    checked_flag,
    checked_int,
    is_outside,
    shapes_differ,
)
from rafters.core.out import check_out
from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import guard_or_false
from rafters.softmax.loss.options import STATISTICS, Kind, Options

_INDEX_DTYPES = (torch.int64, torch.int32)
_LARGEST_SCALE = 2.0**60  # its products stay within float32


def _scale(name: str, value: Any) -> float:
    return checked_between(name, value, 1 / _LARGEST_SCALE, _LARGEST_SCALE, "2^-60 to 2^60")


def _checked(given: Sequence[Any]) -> Options:
    options = Options(*given)
    if options.reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction={options.reduction!r} is unknown; use 'none', 'mean' or 'sum'")
    ignore_index = int(checked_int("ignore_index", options.ignore_index))
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index={ignore_index} does not fit in int64")
    return Options(
        ignore_index,
        options.reduction,
        checked_between("label_smoothing", options.label_smoothing, 0, 1, "0 to 1"),
        checked_between("z_loss", options.z_loss, 0, _LARGEST_SCALE, "0 to 2^60"),
        _scale("temperature", options.temperature),
        None if options.softcap is None else _scale("softcap", options.softcap),
        checked_int("first_class", options.first_class),
        checked_flag("inplace_backward", options.inplace_backward),
    )


def _check_rows(kind: Kind, first: tuple[str, Tensor], target: Tensor) -> None:
    name, x = first
    check_tensor(name, x)
    if x.ndim == 0:
        raise ValueError(f"{name} has shape (), and needs an axis")
    target_name = "tokens" if kind == "token_logprobs" else "target"
    check_beside(target_name, target, x.shape[:-1], _INDEX_DTYPES, first)


def check_whole(name: str, classes: int, weight_name: str, weight: Tensor | None) -> None:
    """What holds for all of the classes, and not for a part of them."""
    if guard_or_false(classes == 0):
        raise ValueError(f"{name} has no classes")
    if weight is not None and shapes_differ(weight.shape, (classes,)):
        raise ValueError(
            f"{weight_name} has shape {tuple(weight.shape)}; give one for each of {classes} classes"
        )


def _check_class_weight(
    name: str, weight: Tensor | None, first: tuple[str, Tensor], start: int, classes: int
) -> None:
    """It is indexed by class, also where the logits are a part of them."""
    if weight is None:
        return
    check_tensor(name, weight)
    check_device(name, weight, *first)
    if weight.ndim != 1 or is_outside(start, 0, weight.shape[0] - classes):
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}; give one for each of "
            f"{start + classes} classes"
        )


def check_forward(
    kind: Kind, logits: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    first, options = ("logits", logits), _checked(rest)
    _check_rows(kind, first, target)
    _check_class_weight("weight", weight, first, options.first_class, logits.shape[-1])
    if kind != "logit_statistics":
        check_whole("logits", logits.shape[-1], "weight", weight)
    return (*options,)


def check_backward(kind: Kind, *arguments: Any) -> tuple[Any, ...]:
    logits, target, weight, rows, total_weight, *grads = arguments[:8]
    checked = check_forward(kind, logits, target, weight, *arguments[8:])
    statistics = (*target.shape, STATISTICS)
    is_reduced = kind == "cross_entropy" and Options(*checked).reduction != "none"
    shape = statistics if kind == "logit_statistics" else () if is_reduced else target.shape
    shapes = [statistics, (), shape, shape, shape]
    names = ("statistics", "total_weight", "grad", "grad_entropy", "grad_lse")
    for name, x, own in zip(names, (rows, total_weight, *grads), shapes, strict=True):
        if x is not None:
            check_beside(name, x, own, [accumulator_dtype(logits)], ("logits", logits))
    return checked


def check_fused(*arguments: Any) -> tuple[Any, ...]:
    logits, target, weight, total_weight, losses, out = arguments[:6]
    checked = check_forward("cross_entropy", logits, target, weight, *arguments[6:])
    dtypes, first = [accumulator_dtype(logits)], ("logits", logits)
    check_beside("total_weight", total_weight, (), dtypes, first)
    check_beside("losses", losses, (target.numel(),), dtypes, first)
    if losses.stride() != (1,):
        raise ValueError(f"losses has strides {losses.stride()}, and must be contiguous")
    check_out(out, logits.shape, logits.dtype, logits.device)
    return checked


def check_statistics(x: Tensor, target: Tensor, **tensors: Tensor) -> None:
    """A layer's, or their gradient."""
    for name, own in tensors.items():
        check_beside(name, own, (*target.shape, STATISTICS), [accumulator_dtype(x)], ("x", x))


def check_linear(kind: Kind, *arguments: Any) -> tuple[Any, ...]:
    x, weight, target, bias, class_weight = arguments[:5]
    first, options = ("x", x), _checked(arguments[5:])
    _check_rows(kind, first, target)
    check_tensor("weight", weight, [x.dtype])
    classes = weight.shape[0] if weight.ndim else 1
    check_beside("weight", weight, (classes, x.shape[-1]), [x.dtype], first)
    if bias is not None:
        check_beside("bias", bias, (classes,), [x.dtype], ("weight", weight))
    _check_class_weight("class_weight", class_weight, first, options.first_class, classes)
    return (*options,)
