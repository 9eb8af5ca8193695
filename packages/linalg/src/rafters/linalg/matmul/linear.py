"""`linear`, its registration with PyTorch, and its derivative."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from rafters.core.autocast import cast_down
from rafters.core.axes import Axes, batch_labels
from rafters.core.backend import AUTO, KERNEL_DTYPES, family_of
from rafters.core.operator import Operator, is_distributed, is_eager, observers
from rafters.core.torch_private import is_any_autocast_enabled
from rafters.core.tracing import guard_or_false
from rafters.linalg.matmul import checks, costs, dispatch, reference
from rafters.linalg.matmul.ops import MATMUL, tf32_switch
from rafters.linalg.matmul.problem import describe_linear


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "fp32",
    out_dtype: torch.dtype | None = None,
    backend: str = AUTO,
) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]` or `[K]`, in the dtype of `x`. Autocast casts all three down.
        bias: `[N]`, or one element. It has the dtype of `x` or of the result, and the kernel adds
            it before rounding to 16 bits.
        precision, out_dtype, backend: as for `matmul`.
    """
    if is_any_autocast_enabled():
        if out_dtype is None and _is_left_to_autocast(x, weight, bias, precision, backend):
            if observers:
                LINEAR.observed((*cast_down(x, weight, bias), precision, None, backend))
            return torch.nn.functional.linear(x, weight, bias)
        x, weight, bias = cast_down(x, weight, bias)
    options = precision, out_dtype
    if bias is not None and is_distributed(bias) and (is_distributed(weight) or is_distributed(x)):
        # With K sharded, each rank would add the bias to its partial sum.
        checks.check_linear(x, weight, bias, *options)
        return LINEAR.call((x, weight, None), options, backend) + bias  # type: ignore[no-any-return]
    return LINEAR.call((x, weight, bias), options, backend)  # type: ignore[no-any-return]


def _is_left_to_autocast(x: Any, weight: Any, bias: Any, precision: Any, backend: Any) -> bool:
    """Whether it is a valid call that our kernels would not speed up: a small or an aligned one.
    Autocast then casts each weight once, however often it is used."""
    if x is None or weight is None or not (is_eager(x, weight) and x.is_cuda):
        return False
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return False
    n, k = weight.shape
    if bias is not None and not (is_eager(x, bias) and bias.shape == (n,)):
        return False
    others = (weight,) if bias is None else (weight, bias)
    return (
        (n % 8 == k % 8 == 0 or x.numel() * n <= costs.HOST_BOUND_FMAS)
        and all(t.dtype in KERNEL_DTYPES and t.device == x.device for t in (x, *others))
        and backend == AUTO
        and precision in checks.PRECISIONS
        and torch.is_autocast_enabled()
    )


def _axes(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Axes:
    rows, columns = batch_labels(x.ndim - 1), ["columns"][: weight.ndim - 1]
    k, of_bias = ("k", []) if bias is None else (None, [*columns, None][: bias.ndim])
    return Axes([[*rows, k], [*columns, k], of_bias], [[*rows, *columns]])


def _is_column_major(x: Tensor) -> bool:
    return (
        x.ndim == 2
        and guard_or_false(x.stride(0) == 1)
        and guard_or_false(x.stride(1) == x.shape[0])
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, precision, _, backend = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
    ctx.layouts = [(t.shape, _is_column_major(t)) for t in (x, weight)]
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    ctx.dtype, ctx.options, ctx.family = x.dtype, (precision,), family_of(backend)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (of_x, of_weight) = ctx.saved_tensors, ctx.layouts

    def gradient(left: Tensor, right: Tensor, shape: Any, is_column_major: bool) -> Tensor:
        """As `nn.Linear`'s, it has the layout of its tensor."""
        pair = (right.T, left.T) if is_column_major else (left, right)
        product: Tensor = MATMUL.call(pair, ctx.options, ctx.family)
        return product.T if is_column_major else product.view(shape)

    rows = _as_matrix(grad if len(of_weight[0]) == 2 else grad.unsqueeze(-1))
    narrowed = rows.to(ctx.dtype)
    dx = dweight = dbias = None
    if ctx.needs_input_grad[0]:
        dx = gradient(narrowed, _as_matrix(weight), *of_x)
    if ctx.needs_input_grad[1]:
        dweight = gradient(narrowed.T, _as_matrix(x), *of_weight)
    if ctx.bias and ctx.needs_input_grad[2]:
        dbias = rows.sum_to_size(ctx.bias[0]).to(ctx.bias[1])
    return dx, dweight, dbias, None, None, None


def _as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)


LINEAR = Operator(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, str precision, ScalarType? out_dtype, str backend)"
    " -> Tensor",
    table=dispatch.TABLE,
    check=checks.check_linear,
    describe=describe_linear,
    fake=lambda x, weight, _, __, dtype: x.new_empty(
        (*x.shape[:-1], *weight.shape[:-1]), dtype=dtype
    ),
    reference=reference.linear,
    flops=lambda x, weight, *_: 2 * x.numel() * prod(weight.shape[:-1]),
    axes=_axes,
    setup_context=_save,
    backward=_backward,
    setting=tf32_switch,
)
