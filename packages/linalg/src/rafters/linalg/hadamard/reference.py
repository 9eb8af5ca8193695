"""The definitions, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rafters.core.torch_private import constant_when_traced
from rafters.linalg.hadamard.matrices import default_base
from rafters.linalg.hadamard.transform import LEAST_AMAX, Call, Quantizer, Transform


def results(call: Call) -> Any:
    signs, base, out = map(call.tensors.get, ("signs", "base", "out"))
    x = call.tensors["x"]
    if call.quantizer:
        return quantize(apply(x.detach(), signs, base, call.transform), call.quantizer)
    y = apply(x, signs, base, call.transform)
    if out is None:
        return y
    out.copy_(y)
    return None


def apply(x: Tensor, signs: Tensor | None, base: Tensor | None, transform: Transform) -> Tensor:
    if x.numel() == 0:
        return x.clone(memory_format=torch.contiguous_format)
    is_double = x.dtype == torch.float64 or transform.extreme
    before, after = transform.factors(x.dtype)
    y = x.to(torch.float64 if is_double else torch.float32) * before
    if signs is not None and not transform.inverse:
        y = y * signs.to(y.dtype)

    y = pad(y, (0, -x.shape[-1] % transform.size))
    y = y.reshape(-1, transform.order or 1, 2**transform.bits)
    if transform.order:
        base = _default_base(transform.order, x.device) if base is None else base
        y = _product(base.T if transform.inverse else base, y)
    for bit in range(transform.bits):
        low, high = y.reshape(-1, 2, 2**bit).unbind(1)
        y = torch.stack((low + high, low - high), 1)
    y = y.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]] * after

    if signs is not None and transform.inverse:
        y = y * signs.to(y.dtype)
    return y.to(x.dtype).contiguous()


def quantize(y: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    groups = y.unflatten(-1, (y.shape[-1] // quantizer.group_size, quantizer.group_size))
    amaxes = groups.abs().amax(-1).float()
    # On a GPU, PyTorch would multiply by the reciprocal of a plain number.
    scales = amaxes.clamp(min=LEAST_AMAX) / torch.full_like(amaxes, quantizer.limit)
    if quantizer.pow2_scale:
        fractions = scales.frexp().mantissa
        scales = torch.where(fractions == 0.5, scales, scales / fractions)
    scales = torch.where(amaxes.isfinite(), scales, torch.nan)

    codes = (groups / scales[..., None]).clamp(-quantizer.limit, quantizer.limit)
    if quantizer.dtype == torch.int8:
        codes = codes.round().nan_to_num(0)
    return codes.flatten(-2).to(quantizer.dtype), scales


def _default_base(order: int, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():  # a `torch.func` transform brings the tracer in here
        return torch.tensor(_entries(order), device=device).view(order, order)
    return default_base(order).on(device)


@constant_when_traced
def _entries(order: int) -> tuple[float, ...]:
    base = default_base(order)
    return tuple(memoryview(base.entries).cast("f" if base.dtype.is_floating_point else "b"))


def _product(matrix: Tensor, columns: Tensor) -> Tensor:
    """In float64 where there is one: neither autocast nor the TF32 switch touches that."""
    dtype = torch.float64 if columns.device.type in ("cpu", "cuda") else columns.dtype
    return torch.einsum("ij,bjc->bic", matrix.to(dtype), columns.to(dtype)).to(columns.dtype)
