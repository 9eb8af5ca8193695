"""What every `out=` argument promises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rafters.core.checks import check_tensor
from rafters.core.plan_cache import Tensors


def check_out(out: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_tensor("out", out, (dtype,))
    if tuple(out.shape) != tuple(shape) or out.device != device:
        raise ValueError(
            f"out must have shape {tuple(shape)} on {device}, "
            f"got {tuple(out.shape)} on {out.device}"
        )


def writing_out(
    run: Callable[..., Any], names: Sequence[str], like: Tensors
) -> Callable[..., None]:
    """Guards `run`, which writes the last of some tensors laid out as `like`."""
    if _may_overlap_itself(like[-1]):
        raise ValueError(
            f"out has strides {like[-1].stride()}, under which its elements may share memory; "
            "pass a tensor from torch.empty"
        )
    out_bytes = _extent(like[-1])
    inputs = [(i, _extent(x)) for i, x in enumerate(like[:-1]) if x is not None and out_bytes]

    def guarded(*tensors: torch.Tensor) -> None:
        out = tensors[-1]
        address = out.data_ptr()
        for i, input_bytes in inputs:
            if input_bytes and -out_bytes < address - tensors[i].data_ptr() < input_bytes:
                raise ValueError(f"out overlaps {names[i]} in memory; pass a tensor of its own")
        run(*tensors)
        torch.autograd.graph.increment_version(out)

    return guarded


def _extent(x: torch.Tensor) -> int:
    """The bytes from its first element through its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def _may_overlap_itself(x: torch.Tensor) -> bool:
    """False if each axis steps past all that the finer ones cover."""
    covered = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < covered:
            return x.numel() > 0
        covered += (size - 1) * stride
    return False
