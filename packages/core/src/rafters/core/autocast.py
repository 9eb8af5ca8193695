"""Autocast, for operators that cast down as a matrix product does."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.amp.autocast_mode import is_autocast_available

from rafters.core.backend import KERNEL_DTYPES


def device_type(x: torch.Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last is slow


def cast_down(*tensors: Any) -> tuple[Any, ...]:
    """In autocast's dtype, if it is on for the first one's device. The arguments are unchecked."""
    if isinstance(first := tensors[0], torch.Tensor):
        kind = device_type(first)
        if kind != "meta" and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
            return tuple([_cast(x, dtype) for x in tensors])
    return tensors


def _cast(x: Any, dtype: torch.dtype) -> Any:
    differs = isinstance(x, torch.Tensor) and x.dtype != dtype and x.dtype in KERNEL_DTYPES
    return x.to(dtype) if differs else x


def without_autocast(x: torch.Tensor) -> AbstractContextManager[Any]:
    if is_autocast_available(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()
