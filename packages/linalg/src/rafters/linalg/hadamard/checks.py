"""Argument checks that hold for symbolic sizes too. `transform.rotation` makes the others."""

from typing import Any

from torch import Tensor

from rafters.core.checks import (
    check_device,
    check_dtype,
    check_tensor,
    checked_finite,
    checked_flag,
    checked_int,
    shapes_differ,
)
from rafters.core.out import check_out
from rafters.core.plan_cache import Options
from rafters.core.tracing import guard_or_false
from rafters.linalg.hadamard.matrices import SIGNED_DTYPES, check_square
from rafters.linalg.hadamard.transform import CODE_LIMITS


def check_transform(x: Tensor, scale: Any) -> Options:
    _check_rows(x)
    return (checked_finite("scale", scale),)


def check_transform_out(x: Tensor, out: Tensor, scale: Any) -> Options:
    options = check_transform(x, scale)
    check_out(out, x.shape, x.dtype, x.device)
    return options


def check_rotate(
    x: Tensor, signs: Tensor | None, base: Tensor | None, block_size: Any, inverse: Any
) -> Options:
    _check_rows(x)
    if block_size is not None:
        block_size = _checked_divisor("block_size", block_size, x)
    if signs is not None:
        check_tensor("signs", signs, SIGNED_DTYPES)
        if shapes_differ(signs.shape, x.shape[-1:]):
            raise ValueError(
                f"signs has shape {tuple(signs.shape)}, and must have ({x.shape[-1]},): "
                "one for each column of x, in all its blocks"
            )
        check_device("signs", signs, "x", x)
    if base is not None:
        check_square(base)
        check_device("base", base, "x", x)
    return block_size, checked_flag("inverse", inverse)


def check_rotate_out(
    x: Tensor, signs: Tensor | None, base: Tensor | None, out: Tensor, *options: Any
) -> Options:
    options = check_rotate(x, signs, base, *options)
    check_out(out, x.shape, x.dtype, x.device)
    return options


def check_quantize(
    x: Tensor,
    signs: Tensor | None,
    base: Tensor | None,
    block_size: Any,
    group_size: Any,
    dtype: Any,
    pow2_scale: Any,
) -> Options:
    block_size, _ = check_rotate(x, signs, base, block_size, False)
    check_dtype("dtype", dtype, tuple(CODE_LIMITS))
    group_size = _checked_divisor("group_size", group_size, x)
    return block_size, group_size, dtype, checked_flag("pow2_scale", pow2_scale)


def _check_rows(x: Tensor) -> None:
    check_tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (), and needs a last axis to transform; pass x[None]")


def _checked_divisor(name: str, value: Any, x: Tensor) -> int:
    divisor = checked_int(name, value)
    if guard_or_false(divisor < 1) or guard_or_false(x.shape[-1] % divisor != 0):
        raise ValueError(
            f"{name}={divisor} does not divide the width of x; "
            f"use a positive divisor of {x.shape[-1]}"
        )
    return divisor
