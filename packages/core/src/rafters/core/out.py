"""What every `out=` argument promises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rafters.core.checks import check_tensor, shapes_differ
from rafters.core.layout import span
from rafters.core.plan_cache import Tensors
from rafters.core.symbolic import lift


def check_out(out: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_tensor("out", out, (dtype,))
    if shapes_differ(out.shape, shape) or out.device != device:
        raise ValueError(
            f"out must have shape {tuple(shape)} on {device}, "
            f"got {tuple(out.shape)} on {out.device}"
        )


def check_no_gradient(reason: str, **tensors: object) -> None:
    """For each call: whether gradients are enabled is no part of a plan."""
    for name, x in tensors.items():
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and {reason}; detach it, or use torch.no_grad()"
            )


def writing_out(
    run: Callable[..., Any], names: Sequence[str], like: Tensors, index: int, *, in_place: bool
) -> Callable[..., None]:
    """Guards `run`, which writes number `index` of some tensors laid out as `like`, against an
    overlap with those before it. With `in_place`, it may be the first, element for element."""
    name, written = names[index], like[index]
    if may_overlap_itself(written):
        raise ValueError(
            f"{name} has strides {written.stride()}, under which its elements may share memory; "
            "pass a tensor from torch.empty"
        )
    out_bytes, before = _extent(written), enumerate(like[:index])
    inputs = tuple((i, _extent(x)) for i, x in before if x is not None and out_bytes)
    twin = 0 if in_place and _steps(like[0]) == _steps(written) else None

    def guarded(run: Any, out_bytes: int, inputs: Any, *tensors: torch.Tensor) -> None:
        out = tensors[index]
        address = out.data_ptr()
        for i, input_bytes in inputs:
            distance = address - tensors[i].data_ptr()
            if input_bytes and -out_bytes < distance < input_bytes and (distance or i != twin):
                or_itself = f", or {names[0]} itself" if in_place else ""
                raise ValueError(
                    f"{name} overlaps {names[i]} in memory; pass a tensor of its own{or_itself}"
                )
        run(*tensors)
        torch.autograd.graph.increment_version(out)

    return lift(partial, guarded, run, out_bytes, inputs)


def _steps(x: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _extent(x: torch.Tensor) -> int:
    """The bytes from its first element through its last."""
    return span(x.shape, x.stride()) * x.dtype.itemsize if x.numel() else 0


def may_overlap_itself(x: torch.Tensor) -> bool:
    """False if each axis steps past all that the finer ones cover."""
    covered = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < covered:
            return x.numel() > 0
        covered += (size - 1) * stride
    return False
