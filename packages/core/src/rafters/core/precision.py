"""The precision of sums and products. PyTorch's global switches are read here, and never set."""

import torch

from rafters.core.torch_private import constant_when_traced, float32_matmul_precision_getter

_LIBRARIES = {"cuda": "cuda", "meta": "cuda", "cpu": "mkldnn"}  # `precompile` plans for a GPU
_SWITCHES = {kind: float32_matmul_precision_getter(name) for kind, name in _LIBRARIES.items()}
_TRUE_FLOAT32 = ("none", "ieee")


def accumulator_dtype(x: torch.Tensor) -> torch.dtype:
    """float32, or float64 for a float64 tensor."""
    return torch.promote_types(x.dtype, torch.float32)


@constant_when_traced
def torch_rounds_float32(device_type: str) -> bool:
    """Whether `torch.matmul` may round float32 operands to TF32 or bfloat16 there."""
    switch = _SWITCHES.get(device_type)
    return switch is not None and switch() not in _TRUE_FLOAT32
