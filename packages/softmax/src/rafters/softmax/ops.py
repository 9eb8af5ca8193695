"""The public functions, their registration with PyTorch, and their derivatives."""

from functools import partial
from typing import Any

import torch

from rafters.core.axes import Axes, all_but
from rafters.core.backend import AUTO, family_of
from rafters.core.checks import (
    check_dtype,
    check_tensor,
    checked_axis,
    checked_finite,
    shapes_differ,
)
from rafters.core.operator import Operator
from rafters.core.plan_cache import Options
from rafters.core.torch_private import is_any_autocast_enabled
from rafters.softmax import dispatch, reference
from rafters.softmax.problem import Problem, describe


def softmax(
    x: torch.Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    backend: str = AUTO,
) -> torch.Tensor:
    """`softmax(scale * x)` along `dim`, as a new contiguous tensor.

    Args:
        x: float32, float16 or bfloat16, with any strides. float64 runs on the `"torch"` backend.
        dim: the axis that sums to one.
        scale: any finite number. The product with `x` never overflows.
        dtype: the result's. By default it is that of `x`, or float32 under CUDA autocast.
            `x` is not rounded to it first.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, `"torch"`), or one of
            `rafters.core.backends("softmax")`. One that cannot serve the input raises ValueError.
    """
    return SOFTMAX.call((x,), (dim, scale, _result_dtype(x, dtype)), backend)  # type: ignore[no-any-return]


def log_softmax(
    x: torch.Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    backend: str = AUTO,
) -> torch.Tensor:
    """The logarithm of `softmax`, without its underflow. The arguments are the same."""
    return LOG_SOFTMAX.call((x,), (dim, scale, _result_dtype(x, dtype)), backend)  # type: ignore[no-any-return]


def _result_dtype(x: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None or not isinstance(x, torch.Tensor):
        return dtype
    is_autocast = is_any_autocast_enabled() and torch.is_autocast_enabled() and x.is_cuda
    if is_autocast and x.dtype != torch.float64:
        return torch.float32
    return x.dtype


def _checked_options(x: torch.Tensor, dim: Any, scale: Any, dtype: Any) -> Options:
    check_dtype("dtype", dtype)
    return checked_axis("dim", dim, x.ndim), checked_finite("scale", scale), dtype


def _check_forward(x: torch.Tensor, *options: Any) -> Options:
    check_tensor("x", x)
    return _checked_options(x, *options)


def _check_backward(grad: torch.Tensor, y: torch.Tensor, *options: Any) -> Options:
    check_tensor("grad", grad)
    check_tensor("y", y)
    if shapes_differ(grad.shape, y.shape) or grad.dtype != y.dtype or grad.device != y.device:
        raise ValueError(
            f"grad ({tuple(grad.shape)}, {grad.dtype}, {grad.device}) must match "
            f"y ({tuple(y.shape)}, {y.dtype}, {y.device})"
        )
    return _checked_options(y, *options)


def _fake(first: torch.Tensor, *rest: Any) -> torch.Tensor:
    return first.new_empty(first.shape, dtype=rest[-1])


def _axes(x: torch.Tensor, dim: int, *_: Any) -> Axes:
    rows = all_but(dim, x.ndim)
    return Axes([rows], [rows])


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, dim, scale, _, backend = inputs
    ctx.save_for_backward(output)
    ctx.arguments = (dim, scale, x.dtype), backend if backend == AUTO else family_of(backend)


def _register(name: str, *, log: bool) -> tuple[Operator[Problem], Operator[Problem]]:
    options = "int dim, float scale, ScalarType dtype, str backend"
    gradient = Operator(
        f"{name}_backward",
        f"(Tensor grad, Tensor y, {options}) -> Tensor",
        table=dispatch.BACKWARD,
        check=_check_backward,
        describe=lambda grad, y, *options: describe((grad, y), *options, log=log),
        fake=_fake,
        reference=partial(reference.backward, log=log),
        varying=["scale"],
    )

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        return gradient.call((grad, y), *ctx.arguments), None, None, None, None

    forward = Operator(
        name,
        f"(Tensor x, {options}) -> Tensor",
        table=dispatch.FORWARD,
        check=_check_forward,
        describe=lambda x, *options: describe((x,), *options, log=log),
        fake=_fake,
        reference=partial(reference.forward, log=log),
        varying=["scale"],
        axes=_axes,
        setup_context=_save,
        backward=backward,
    )
    return forward, gradient


SOFTMAX, SOFTMAX_BACKWARD = _register("softmax", log=False)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = _register("log_softmax", log=True)
