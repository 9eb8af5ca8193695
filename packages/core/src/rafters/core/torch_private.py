"""Every use of PyTorch's private interfaces. The public twins cost microseconds or do not exist."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_F = TypeVar("_F")

_C: Any = torch._C
_has_function_mode = _C._is_torch_function_mode_enabled


def current_device_getter() -> Callable[[], int]:
    getter: Callable[[], int] = _C._cuda_getDevice
    return getter


def current_stream_getter() -> Callable[[int], int]:
    """From a device's index to its current raw stream."""
    getter: Callable[[int], int] = _C._cuda_getCurrentRawStream
    return getter


def cuda_allocator() -> Callable[..., torch.Tensor]:
    """From shape, strides and dtype to an empty tensor on the current GPU, as Inductor does it."""
    allocate: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
    return allocate


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """One C call that tells whether other tensors have these classes, shapes, strides, dtypes,
    devices, `requires_grad` and dispatch keys. The keys include the thread's: dispatch modes,
    tracing, `torch.func` transforms, inference mode, and whether autocast is on."""
    guards = _C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    )
    check: Callable[..., bool] = guards.check
    return check


def escapes_guards() -> object:
    """Truthy if a function mode or forward-mode differentiation is active on this thread."""
    return _has_function_mode() or forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Whether a transform, a mode or a tracer on this thread must see operator calls."""
    has_mode = _C._len_torch_dispatch_stack() or _has_function_mode()
    return bool(has_mode or _C._is_tracing() or is_transformed())


def float32_matmul_precision(library: str) -> str:
    """What the global switches let "cuda" or "mkldnn" use: "none", "ieee", "tf32" or "bf16"."""
    precision: str = _C._get_fp32_precision_getter(library, "matmul")
    return precision


def constant_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def plain_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less its handling of `torch.func` transforms."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
