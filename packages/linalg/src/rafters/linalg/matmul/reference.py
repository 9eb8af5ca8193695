"""The products in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rafters.core.autocast import device_type, without_autocast
from rafters.core.precision import torch_rounds_float32
from rafters.core.torch_private import is_transformed
from rafters.core.tracing import is_traced


def product(a: Tensor, b: Tensor, precision: str, out_dtype: torch.dtype | None = None) -> Tensor:
    return _accurately(torch.matmul, (a, b), precision, out_dtype or a.dtype)


def product_into(a: Tensor, b: Tensor, out: Tensor, precision: str) -> None:
    is_direct = _working_dtype(device_type(a), a.dtype, precision, out.dtype) == a.dtype
    if is_direct and out.is_contiguous() and a.ndim > 1:  # it would resize a vector's
        torch.matmul(a, b, out=out)
    else:
        out.copy_(product(a, b, precision, out.dtype))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, out_dtype: torch.dtype | None
) -> Tensor:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return _accurately(_linear, tensors, precision, out_dtype or x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim == 2 or bias is None:
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x, weight[None], bias).squeeze(-1)


def _accurately(
    function: Callable[..., Tensor], tensors: tuple[Any, ...], precision: str, dtype: torch.dtype
) -> Tensor:
    """The result is contiguous."""
    first = tensors[0]
    kind = device_type(first)
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with without_autocast(first):
            return _accurately(function, tensors, precision, dtype)
    working = _working_dtype(kind, first.dtype, precision, dtype)
    if working == first.dtype:
        return function(*tensors).contiguous()
    return function(*[_widened(x, working) for x in tensors]).to(dtype).contiguous()


def _working_dtype(
    kind: str, operands: torch.dtype, precision: str, result: torch.dtype
) -> torch.dtype:
    """float64 where PyTorch's switches deny true float32."""
    # With AMX, PyTorch's 16-bit product flushes subnormals and lets a NaN spoil the row before.
    dtype = torch.float32 if kind == "cpu" and result.itemsize == 2 else result
    # TF32 holds 16-bit values exactly. On a CPU the switches may mean bfloat16.
    must_be_true = (precision == "fp32" and operands == torch.float32) or kind == "cpu"
    is_denied = dtype == torch.float32 and must_be_true and torch_rounds_float32(kind)
    return torch.float64 if is_denied else dtype


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An expanded axis stays so, unless each of its entries needs its own derivative."""
    if is_traced(x) or is_transformed() or (x.requires_grad and torch.is_grad_enabled()):
        return x.to(dtype)
    distinct = tuple(slice(None if stride else 1) for stride in x.stride())
    return x[distinct].to(dtype).expand(x.shape)
