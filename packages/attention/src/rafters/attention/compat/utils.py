"""The helpers of `natten.utils` and `natten.types`, with which people write their own layers."""

import logging
from math import prod
from typing import Any

import torch
from torch import Tensor

from rafters.attention.checks import check_fit, checked_window, per_axis
from rafters.attention.compat.naming import RANKS, Names
from rafters.attention.unfused.checks import count_additional

_Axes = tuple[int, ...]
_Flags = tuple[bool, ...]


def _aliases(stem: str, kind: type) -> Names:
    """Such as `Dimension2DType`, and `Dimension2DTypeOrDed`, which may also be one value."""
    tuples: Names = {f"{stem}{rank}DType": tuple[(kind,) * rank] for rank in RANKS}  # type: ignore[misc]
    first, second, third = tuples.values()
    tuples[f"{stem}Type"] = first | second | third
    return tuples | {f"{name}OrDed": kind | alias for name, alias in tuples.items()}


TYPES = {"NoneType": type(None), **_aliases("Dimension", int), **_aliases("CausalArg", bool)}


def create_dim_from_int(na_dim: int, value: int) -> _Axes:
    return (value,) * na_dim


def create_causal_arg_from_bool(na_dim: int, value: bool) -> _Flags:
    return (value,) * na_dim


def check_input_size_arg(na_dim: int, input_size: Any) -> _Axes:
    return per_axis("input_size", input_size, na_dim)


def check_kernel_size_arg(na_dim: int, kernel_size: Any) -> _Axes:
    return per_axis("kernel_size", kernel_size, na_dim)


def check_stride_arg(na_dim: int, stride: Any) -> _Axes:
    return per_axis("stride", 1 if stride is None else stride, na_dim)


def check_dilation_arg(na_dim: int, dilation: Any) -> _Axes:
    return per_axis("dilation", 1 if dilation is None else dilation, na_dim)


def check_causal_arg(na_dim: int, is_causal: Any) -> _Flags:
    return per_axis("is_causal", False if is_causal is None else is_causal, na_dim, bool)


def check_all_args(na_dim: int, kernel_size: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    size, _, *rest = check_all_args_with_stride(na_dim, kernel_size, 1, dilation, is_causal)
    return size, *rest


def check_all_args_with_stride(
    na_dim: int, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any
) -> tuple[Any, ...]:
    """0.21's `check_all_args`."""
    steps = check_stride_arg(na_dim, stride), check_dilation_arg(na_dim, dilation)
    return checked_window(na_dim, kernel_size, *steps, check_causal_arg(na_dim, is_causal))


def check_args_against_input(
    input_tensor: Tensor, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any
) -> None:
    grid = input_tensor.shape[1:-2]
    window = check_all_args_with_stride(len(grid), kernel_size, stride, dilation, is_causal)
    check_fit(grid, window[0], window[2])


def check_tiling_config(na_dim: int, tiling_config: Any) -> Any:
    """Tiles have no effect, so any will do."""
    return tiling_config


def get_num_na_weights(kernel_size: _Axes) -> int:
    return prod(kernel_size)


def make_attn_tensor_from_input(input_tensor: Tensor, attention_dim: int) -> Tensor:
    shape = (*input_tensor.shape[:-1], attention_dim)
    return input_tensor.new_empty(shape, requires_grad=input_tensor.requires_grad)


def check_additional_keys(input_tensor: Tensor, additional_keys: Tensor | None) -> int:
    """How many there are."""
    return count_additional("additional_keys", additional_keys, input_tensor)


def check_additional_values(
    attn_tensor: Tensor, additional_values: Tensor | None, value: Tensor, expected_attn_weights: int
) -> int:
    """How many there are."""
    count = count_additional("additional_values", additional_values, value)
    if (slots := attn_tensor.shape[-1]) != expected_attn_weights + count:
        raise ValueError(
            f"attn_tensor has {slots} weights for each query, and there are "
            f"{expected_attn_weights} keys in a window and {count} additional_values"
        )
    return count


def get_device_cc(device_index: Any = None) -> int:
    """The compute capability, such as 90. It is 0 for a device that is no NVIDIA GPU."""
    is_named = isinstance(device_index, str | torch.device)
    if not is_cuda(torch.device(device_index if is_named else "cuda")):
        return 0
    major, minor = torch.cuda.get_device_capability(device_index)
    return 10 * major + minor


def get_cc_of_device(device: Any = None) -> int:
    """0.21's `get_device_cc`."""
    return get_device_cc(device)


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.is_available()


def is_rocm(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is not None and torch.cuda.is_available()


def is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def get_logger(name: str) -> logging.Logger:
    return logging.getLogger(name)
