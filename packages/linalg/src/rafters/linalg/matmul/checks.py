"""Argument checks and shape rules. They hold for symbolic sizes too."""

from typing import Any

from torch import Tensor

from rafters.core.checks import check_device, check_tensor
from rafters.core.out import check_out
from rafters.core.plan_cache import Options

PRECISIONS = ("fp32", "tf32")


def check_matmul(a: Tensor, b: Tensor, precision: Any) -> Options:
    check_tensor("a", a)
    check_tensor("b", b, (a.dtype,))
    check_device("b", b, "a", a)
    result_shape(a, b)
    if not isinstance(precision, str):
        raise TypeError(f"precision must be 'fp32' or 'tf32', got {precision!r}")
    if precision not in PRECISIONS:
        raise ValueError(f"precision={precision!r} is unknown; use 'fp32' or 'tf32'")
    return (precision,)


def check_matmul_out(a: Tensor, b: Tensor, out: Tensor, precision: Any) -> Options:
    options = check_matmul(a, b, precision)
    check_out(out, result_shape(a, b), a.dtype, a.device)
    return options


def result_shape(a: Tensor, b: Tensor) -> list[int]:
    """By the rules of `torch.matmul`."""
    for name, x in (("a", a), ("b", b)):
        if x.ndim == 0:
            raise ValueError(f"{name} has shape (), and needs an axis; pass {name}[None]")
    inner = -2 if b.ndim > 1 else -1
    if a.shape[-1] != b.shape[inner]:
        raise ValueError(
            f"{_shapes(a, b)}: axis {inner} of b must have the {a.shape[-1]} elements of a's last"
        )
    batch = []
    for axis in range(-max(a.ndim, b.ndim), -2):
        of_a, of_b = (x.shape[axis] if x.ndim >= -axis else 1 for x in (a, b))
        if of_a != 1 and of_b != 1 and of_a != of_b:
            raise ValueError(f"{_shapes(a, b)}: along axis {axis} they must agree, or one have 1")
        batch.append(of_b if of_a == 1 else of_a)
    return [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())]


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}"
