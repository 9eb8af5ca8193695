"""Every use of PyTorch's private interfaces. The public twins cost microseconds or do not exist."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

_C = torch._C


def device_and_stream_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions for the current CUDA device, and for a device's current raw stream."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def is_intercepted() -> bool:
    """Whether a mode or a tracer on this thread must see operator calls."""
    return bool(
        _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._is_tracing()
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
