"""The definitions, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rafters.core.autocast import without_autocast
from rafters.core.precision import torch_rounds_float32
from rafters.core.torch_private import constant_when_traced
from rafters.core.tracing import guard_or_false, is_readable_on_cpu, is_traced
from rafters.linalg.hadamard.matrices import default_base
from rafters.linalg.hadamard.transform import LEAST_AMAX, Call, Quantizer, Transform

_FACTOR_BITS = 4
_WORD_BITS = 52  # exact too where a runtime takes integer powers in float64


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
    if guard_or_false(x.numel() == 0):
        return x.clone(memory_format=torch.contiguous_format)
    is_double = x.dtype == torch.float64 or transform.extreme
    before, after = transform.factors(x.dtype)
    y = x.to(torch.float64 if is_double else torch.float32) * before
    if signs is not None and not transform.inverse:
        y = y * signs.to(y.dtype)

    if padding := -x.shape[-1] % transform.size:
        y = pad(y, (0, padding))
    padded = y.shape
    y = y.reshape(-1, transform.order or 1, 2**transform.bits)
    if transform.order:
        base = _default_base(transform.order, x) if base is None else base
        y = _product(base.T if transform.inverse else base, y)
    y = _sylvester(y, transform.bits).reshape(padded)[..., : x.shape[-1]] * after

    if signs is not None and transform.inverse:
        y = y * signs.to(y.dtype)
    return y.to(x.dtype).contiguous()


def _sylvester(y: Tensor, bits: int) -> Tensor:
    """Sylvester's matrix times each run of 2^bits elements, in any shape."""
    if is_readable_on_cpu(y) and not torch_rounds_float32("cpu"):
        result = _by_products(y, bits)
        # A product's partial sums can overflow where those of the butterflies do not.
        if result.sum().isfinite():
            return result
    for bit in range(bits):
        low, high = y.reshape(-1, 2, 2**bit).unbind(1)
        y = torch.stack((low + high, low - high), 1)
    return y


def _by_products(y: Tensor, bits: int) -> Tensor:
    """The matrix is a Kronecker product of small ones. A CPU multiplies by one of those in less
    time than it takes for one stage of butterflies."""
    with without_autocast(y):
        for done in range(0, bits, _FACTOR_BITS):
            order = 2 ** min(_FACTOR_BITS, bits - done)
            factor = default_base(order).on(y.device).to(y.dtype)
            y = factor @ y.reshape(-1, order, 2**done) if done else y.reshape(-1, order) @ factor
    return y


def quantize(y: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    groups = y.unflatten(-1, (y.shape[-1] // quantizer.group_size, quantizer.group_size))
    amaxes = groups.abs().amax(-1).float()
    # On a GPU, PyTorch would multiply by the reciprocal of a plain number.
    scales = amaxes.clamp(min=LEAST_AMAX) / torch.full_like(amaxes, quantizer.limit)
    if quantizer.pow2_scale:
        nearest = scales.log2().round().exp2()
        scales = torch.where(nearest < scales, 2 * nearest, nearest)
    scales = torch.where(amaxes.isfinite(), scales, torch.nan)

    codes = (groups / scales[..., None]).clamp(-quantizer.limit, quantizer.limit)
    if quantizer.dtype == torch.int8:
        codes = codes.round().nan_to_num(0)
    return codes.flatten(-2).to(quantizer.dtype), scales


def _default_base(order: int, like: Tensor) -> Tensor:
    if not is_traced(like):
        return default_base(order).on(like.device)
    # A decomposition may hold numbers, but no constant tensor. So the signs come as bits.
    words = torch.cat([like.new_full((1,), word, dtype=torch.int64) for word in _words(order)])
    bits = words[:, None] // 2 ** torch.arange(_WORD_BITS, device=like.device) % 2
    return 1 - 2 * bits.flatten()[: order * order].view(order, order)


@constant_when_traced
def _words(order: int) -> tuple[int, ...]:
    base = default_base(order)
    entries = memoryview(base.entries).cast("f" if base.dtype.is_floating_point else "b")
    runs = (entries[i : i + _WORD_BITS] for i in range(0, len(entries), _WORD_BITS))
    return tuple(sum((x < 0) << bit for bit, x in enumerate(run)) for run in runs)


def _product(matrix: Tensor, columns: Tensor) -> Tensor:
    """In float64 where there is one: neither autocast nor the TF32 switch touches that."""
    dtype = torch.float64 if columns.device.type in ("cpu", "cuda") else columns.dtype
    return torch.einsum("ij,bjc->bic", matrix.to(dtype), columns.to(dtype)).to(columns.dtype)
