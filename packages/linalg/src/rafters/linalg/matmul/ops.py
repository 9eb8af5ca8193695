"""The public function, its registration with PyTorch, and its derivative."""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from rafters.core.autocast import cast_down
from rafters.core.axes import Axes, batch_labels
from rafters.core.backend import AUTO, KERNEL_DTYPES, family_of
from rafters.core.operator import Operator, is_eager, observers
from rafters.core.out import check_no_gradient
from rafters.core.torch_private import float32_matmul_precision_getter, is_any_autocast_enabled
from rafters.core.tracing import guard_or_false, is_traced
from rafters.linalg.matmul import checks, costs, dispatch, reference
from rafters.linalg.matmul.problem import describe


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    precision: str = "fp32",
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """`a @ b`, by the shape rules of `torch.matmul`.

    Args:
        a, b: both float32, float16 or bfloat16, with any strides. float64 runs on the `"torch"`
            backend. Autocast casts them down, unless there is an `out`.
        precision: for float32 inputs. `"fp32"` is at least as accurate as cuBLAS's float32.
            `"tf32"` lets the inputs be rounded to 11 bits. PyTorch's global TF32 switch changes
            neither.
        out_dtype: the result's: by default that of the inputs, and for 16-bit ones float32 too.
        out: where to write the result. It overlaps neither input.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, or `"torch"` for cuBLAS), or one of
            `rafters.core.backends("matmul")`. One that cannot serve the input raises ValueError.
    """
    if out is None:
        if is_any_autocast_enabled():
            if out_dtype is None and _is_left_to_autocast(a, b, precision, backend):
                if observers:
                    MATMUL.observed((*cast_down(a, b), precision, backend))
                return torch.matmul(a, b)
            a, b = cast_down(a, b)
        if out_dtype is not None:
            return MATMUL_DTYPE.call((a, b), (precision, out_dtype), backend)  # type: ignore[no-any-return]
        return MATMUL.call((a, b), (precision,), backend)  # type: ignore[no-any-return]
    if out_dtype is not None or getattr(out, "dtype", None) != getattr(a, "dtype", None):
        checks.check_out_dtype(a, out, out_dtype)
    check_no_gradient("out= records none", a=a, b=b, out=out)
    MATMUL_OUT.call((a, b, out), (precision,), backend)
    return out


def _is_left_to_autocast(a: Any, b: Any, precision: Any, backend: Any) -> bool:
    """Whether it is a valid product that "auto" gives to cuBLAS, with no batch to broadcast.
    PyTorch's own casts then cost the host less than ours, and it caches those of weights."""
    if a is None or b is None or not (is_eager(a, b) and a.is_cuda and a.device == b.device):
        return False
    of_a, of_b = a.shape, b.shape
    return (
        len(of_a) >= len(of_b) >= 2
        and of_a[-1] == of_b[-2]
        and (len(of_b) == 2 or of_a[:-2] == of_b[:-2])
        and a.numel() * of_b[-1] <= costs.HOST_BOUND_FMAS
        and a.dtype in KERNEL_DTYPES
        and b.dtype in KERNEL_DTYPES
        and backend == AUTO
        and precision in checks.PRECISIONS
        and torch.is_autocast_enabled()
    )


def _axes(a: Tensor, b: Tensor, *rest: Any) -> Axes:
    rows, columns = ["rows"][: a.ndim - 1], ["columns"][: b.ndim - 1]
    of_a = [*batch_labels(a.ndim - 2), *rows, "k"]
    of_b = [*batch_labels(b.ndim - 2), "k", *columns]
    result = [*batch_labels(max(a.ndim, b.ndim) - 2), *rows, *columns]
    return Axes([of_a, of_b, *[result for x in rest if isinstance(x, Tensor)]], [result])


def _flops(a: Tensor, b: Tensor, *_: Any) -> int:
    return 2 * prod(checks.matmul_shape(a.shape, b.shape)) * a.shape[-1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, precision, *_, backend = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.shapes, ctx.options, ctx.family = (a.shape, b.shape), (precision,), family_of(backend)
    ctx.dtype = a.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
    a_is_vector, b_is_vector = len(a_shape) == 1, len(b_shape) == 1
    if grad.dtype != ctx.dtype:
        grad = grad.to(ctx.dtype)
    if b_is_vector:
        grad = grad.unsqueeze(-1)
    if a_is_vector:
        grad = grad.unsqueeze(-2)

    traced = is_traced(grad)  # its sizes may then depend on data, so it takes no shortcut

    def gradient(left: Tensor, right: Tensor, shape: Any) -> Tensor:
        if traced or grad.shape[:-2] != shape[:-2]:
            left, right = _with_batch_in_k(left, right, shape[:-2])
        product: Tensor = MATMUL.call((left, right), ctx.options, ctx.family)
        return product.reshape(shape) if traced or product.shape != shape else product

    da = db = None
    if ctx.needs_input_grad[0]:
        da = gradient(grad, b.unsqueeze(0) if b_is_vector else b.mT, a_shape)
    if ctx.needs_input_grad[1]:
        db = gradient(a.unsqueeze(1) if a_is_vector else a.mT, grad, b_shape)
    return da, db, *[None] * (len(ctx.needs_input_grad) - 2)


def _with_batch_in_k(left: Tensor, right: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
    """Operands whose product is that of these, summed over the batch axes that `batch` lacks.

    The sum is then rounded once, and its terms take no memory.
    """
    rank = max(left.ndim, right.ndim) - 2
    sizes = [*[1] * (rank - len(batch)), *batch]
    full = [x if x.ndim == rank + 2 else x[(None,) * (rank + 2 - x.ndim)] for x in (left.mT, right)]
    ones = [i for i in range(rank) if guard_or_false(sizes[i] == 1)]
    summed = [i for i in ones if not all(guard_or_false(x.shape[i] == 1) for x in full)]
    if not summed:
        return left, right
    last = list(range(rank - len(summed), rank))
    left, right = (x.movedim(summed, last).flatten(last[0], rank) for x in full)
    return left.mT, right


tf32_switch = float32_matmul_precision_getter("cuda")
_operator = partial(Operator, table=dispatch.TABLE, flops=_flops, axes=_axes, setting=tf32_switch)
_product = partial(_operator, reference=reference.product, setup_context=_save, backward=_backward)

MATMUL = _product(
    "matmul",
    "(Tensor a, Tensor b, str precision, str backend) -> Tensor",
    check=checks.check_matmul,
    describe=lambda a, b, precision: describe(a, b, None, precision),
    fake=lambda a, b, _: a.new_empty(checks.matmul_shape(a.shape, b.shape)),
)
MATMUL_DTYPE = _product(
    "matmul_dtype",
    "(Tensor a, Tensor b, str precision, ScalarType out_dtype, str backend) -> Tensor",
    check=checks.check_matmul_dtype,
    describe=lambda a, b, *options: describe(a, b, None, *options),
    fake=lambda a, b, _, dtype: a.new_empty(checks.matmul_shape(a.shape, b.shape), dtype=dtype),
)
MATMUL_OUT = _operator(
    "matmul_out",
    "(Tensor a, Tensor b, Tensor(a!) out, str precision, str backend) -> ()",
    check=checks.check_matmul_out,
    describe=describe,
    fake=lambda *_: None,
    reference=reference.product_into,
)
