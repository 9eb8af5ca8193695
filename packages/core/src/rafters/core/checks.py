"""Argument checks that several operators share. Each error names the argument and its value."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from rafters.core.symbolic import lift
from rafters.core.tracing import guard_or_false

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LARGEST_FLOAT = 1.7976931348623157e308


def _names(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    """A dense tensor of one of these dtypes."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {_names(dtypes)}, got {value.dtype}")
    if value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")


def check_device(name: str, x: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    if x.device != first.device:
        raise ValueError(f"{name} is on {x.device}; move it to {first.device}, with {first_name}")


def shapes_differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    pairs = zip(shape, other, strict=False)
    return len(shape) != len(other) or any(guard_or_false(a != b) for a, b in pairs)


def check_beside(
    name: str,
    x: Any,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    first: tuple[str, torch.Tensor],
) -> None:
    """A tensor of this shape, on the device of the named tensor that the shape comes from."""
    check_tensor(name, x, dtypes)
    check_device(name, x, *first)
    if shapes_differ(x.shape, shape):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, and must have {tuple(shape)} to go with "
            f"{first[0]} of shape {tuple(first[1].shape)}. "
            "Classes, experts and features are the last axis"
        )


def is_outside(value: Any, least: Any, most: Any) -> bool:
    return guard_or_false(value < least) or guard_or_false(value > most)


def check_dtype(name: str, value: object, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, torch.dtype) or value not in dtypes:
        raise TypeError(f"{name} must be torch.{_names(dtypes)}, got {value!r}")


def checked_int(name: str, value: Any) -> int:
    """A symbolic one stays so."""
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return value


def checked_axis(name: str, value: Any, ndim: int) -> int:
    """The axis, counted from the front. As in PyTorch, a scalar has one."""
    axis, count = int(checked_int(name, value)), max(ndim, 1)
    if not -count <= axis < count:
        raise ValueError(
            f"{name}={axis} is out of range for a tensor with {ndim} axes; "
            f"use {-count} to {count - 1}"
        )
    return axis % count


def checked_finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(
        value, (numbers.Real, torch.SymFloat, torch.SymInt)
    ):
        raise TypeError(f"{name} must be a Python number, got {value!r}")
    # NumPy's narrow floats would overflow in the comparison, and a huge int in `float`.
    is_plain = isinstance(value, (int, float, torch.SymFloat, torch.SymInt))
    number: Any = value if is_plain else float(value)
    if guard_or_false(number != number) or is_outside(number, -_LARGEST_FLOAT, _LARGEST_FLOAT):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return lift(float, number) + 0.0  # -0 and 0 share a plan, so they must give the same bits


def checked_between(name: str, value: Any, least: float, most: float, span: str) -> float:
    """`span` gives the two bounds as the error shows them."""
    number = checked_finite(name, value)
    if is_outside(number, least, most):
        raise ValueError(f"{name}={value!r} is out of range; use {span}")
    return number
