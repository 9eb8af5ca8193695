"""Argument checks and shape rules. They hold for symbolic sizes too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.core.checks import check_device, check_dtype, check_tensor
from rafters.core.out import check_out
from rafters.core.plan_cache import Options
from rafters.core.tracing import guard_or_false

PRECISIONS = ("fp32", "tf32")


def check_matmul(a: Tensor, b: Tensor, precision: Any) -> Options:
    check_tensor("a", a)
    check_tensor("b", b, (a.dtype,))
    check_device("b", b, "a", a)
    matmul_shape(a.shape, b.shape)
    _check_precision(precision)
    return (precision,)


def check_matmul_dtype(a: Tensor, b: Tensor, precision: Any, out_dtype: Any) -> Options:
    options = check_matmul(a, b, precision)
    check_dtype("out_dtype", out_dtype, _result_dtypes(a))
    return (*options, out_dtype)


def check_matmul_out(a: Tensor, b: Tensor, out: Tensor, precision: Any) -> Options:
    """It takes either dtype of a result. `check_out_dtype` holds `out` to the one asked for."""
    options = check_matmul(a, b, precision)
    is_wider = isinstance(out, Tensor) and out.dtype in _result_dtypes(a)
    check_out(out, matmul_shape(a.shape, b.shape), out.dtype if is_wider else a.dtype, a.device)
    return options


def check_out_dtype(a: Tensor, out: Tensor, out_dtype: Any) -> None:
    check_tensor("a", a)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, _result_dtypes(a))
    check_tensor("out", out, (out_dtype or a.dtype,))


def check_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: Any, out_dtype: Any
) -> Options:
    check_tensor("x", x)
    check_tensor("weight", weight, (x.dtype,))
    check_device("weight", weight, "x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (), and needs an axis; pass x[None]")
    if weight.ndim not in (1, 2) or guard_or_false(weight.shape[-1] != x.shape[-1]):
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has {tuple(weight.shape)}: "
            f"weight must have (N, {x.shape[-1]}) or ({x.shape[-1]},)"
        )
    _check_precision(precision)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, _result_dtypes(x))
    if bias is not None:
        check_tensor(
            "bias", bias, (x.dtype,) if out_dtype is None else _result_dtypes(x, out_dtype)
        )
        check_device("bias", bias, "x", x)
        n = weight.shape[0] if weight.ndim == 2 else 1
        if bias.ndim > 1 or all(guard_or_false(bias.numel() != count) for count in (n, 1)):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, and must have ({n},) or ()")
    return precision, out_dtype


def _check_precision(precision: Any) -> None:
    if not isinstance(precision, str):
        raise TypeError(f"precision must be 'fp32' or 'tf32', got {precision!r}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision={precision!r} is unknown; use 'fp32' or 'tf32'")


def _result_dtypes(a: Tensor, wider: torch.dtype = torch.float32) -> tuple[torch.dtype, ...]:
    return (a.dtype, wider) if a.dtype.itemsize < wider.itemsize else (a.dtype,)


def matmul_shape(a: Sequence[int], b: Sequence[int]) -> list[int]:
    """Of the result, by the rules of `torch.matmul`."""
    for name, shape in (("a", a), ("b", b)):
        if len(shape) == 0:
            raise ValueError(f"{name} has shape (), and needs an axis; pass {name}[None]")
    inner = -2 if len(b) > 1 else -1
    if guard_or_false(a[-1] != b[inner]):
        raise ValueError(
            f"{_shapes(a, b)}: axis {inner} of b must have the {a[-1]} elements of a's last"
        )
    batch = []
    for axis in range(-max(len(a), len(b)), -2):
        of_a, of_b = (shape[axis] if len(shape) >= -axis else 1 for shape in (a, b))
        a_broadcasts = guard_or_false(of_a == 1)
        if not (a_broadcasts or guard_or_false(of_b == 1) or guard_or_false(of_a == of_b)):
            if guard_or_false(of_a != of_b):
                raise ValueError(
                    f"{_shapes(a, b)}: along axis {axis} they must agree, or one have 1"
                )
            torch._check(of_a == of_b)  # as in PyTorch, a size that depends on data is no 1
        batch.append(of_b if a_broadcasts else of_a)
    return [*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]


def _shapes(a: Sequence[int], b: Sequence[int]) -> str:
    return f"a has shape {tuple(a)} and b has {tuple(b)}"
