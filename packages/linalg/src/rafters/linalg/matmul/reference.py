"""The product in plain PyTorch."""

import torch
from torch import Tensor

from rafters.core.autocast import without_autocast
from rafters.core.precision import torch_rounds_float32


def product(a: Tensor, b: Tensor, out: Tensor | None = None, *, precision: str) -> Tensor:
    """In float64 where PyTorch's switches deny true float32. A new result is contiguous."""
    kind = "cuda" if a.is_cuda else a.device.type
    if (
        kind != "meta"
        and torch.is_autocast_enabled(kind)
        and a.dtype != torch.get_autocast_dtype(kind)
    ):
        with without_autocast(a):
            return product(a, b, out, precision=precision)
    # For TF32 on a CPU too: there the switches may mean bfloat16.
    must_be_true = precision == "fp32" or kind == "cpu"
    if kind == "cpu" and a.dtype in (torch.bfloat16, torch.float16):
        # With AMX, PyTorch's product flushes subnormals and lets a NaN spoil the row before.
        result = product(a.float(), b.float(), precision=precision).to(a.dtype)
    elif a.dtype == torch.float32 and must_be_true and torch_rounds_float32(kind):
        result = torch.matmul(a.double(), b.double()).float()
    elif out is not None and out.is_contiguous() and a.ndim > 1:  # it would resize a vector's
        return torch.matmul(a, b, out=out)
    else:
        result = torch.matmul(a, b)
    return result.contiguous() if out is None else out.copy_(result)
