"""The public functions, their registration with PyTorch, and their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rafters.core.axes import Axes, Labels, all_but
from rafters.core.backend import AUTO, family_of
from rafters.core.operator import Operator, tensor_names
from rafters.core.out import check_no_gradient
from rafters.linalg.hadamard import checks, dispatch, reference
from rafters.linalg.hadamard.problem import Problem, describe
from rafters.linalg.hadamard.transform import Call, Quantizer, padded_transform, rotation


def hadamard_transform(
    x: Tensor, scale: float = 1.0, *, out: Tensor | None = None, backend: str = AUTO
) -> Tensor:
    """`scale * H @ row` for each row of the last axis. H is Sylvester's matrix, as SciPy's is.

    This is the call of `fast-hadamard-transform` and `sgl_kernel`. It does not normalise.

    Warning:
        A width that is no power of two is padded with zeros, and the result is cut back. That
        is not a rotation, and cannot be undone. Use `hadamard_rotate` for such widths.

    Args:
        x: float32, float16 or bfloat16, with any strides. Sums are taken in float32 and rounded
            once. float64 runs on the `"torch"` backend.
        scale: any finite number.
        out: where to write the result: `x` itself, or a tensor that does not overlap it.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, `"torch"`), or one of
            `rafters.core.backends("hadamard_transform")`. One that cannot serve the input raises
            ValueError.
    """
    if out is None:
        return TRANSFORM.call((x,), (scale,), backend)  # type: ignore[no-any-return]
    check_no_gradient("out= records none", x=x, out=out)
    TRANSFORM_OUT.call((x, out), (scale,), backend)
    return out


def hadamard_rotate(
    x: Tensor,
    *,
    block_size: int | None = None,
    signs: Tensor | None = None,
    base: Tensor | None = None,
    inverse: bool = False,
    out: Tensor | None = None,
    backend: str = AUTO,
) -> Tensor:
    """An orthonormal rotation: each block of n columns becomes `H @ (signs * block) / sqrt(n)`.

    For n = m * 2^p, H is `kron(base, hadamard_matrix(2^p))`.

    Args:
        x: as for `hadamard_transform`.
        block_size: n, which divides the width. By default it is the width.
        signs: +1 or -1 for each column of x, in a float or a signed integer type.
        base: a Hadamard matrix of order m, in such a type. Its values are not checked: see
            `check_hadamard`. By default it is `hadamard_matrix(m)`, with m four times the odd
            part of n, and a power of two needs none.
        inverse: whether to undo the rotation that the same arguments make.
        out: as for `hadamard_transform`.
        backend: likewise.
    """
    _check_fixed(signs, base)
    if out is None:
        return ROTATE.call((x, signs, base), (block_size, inverse), backend)  # type: ignore[no-any-return]
    check_no_gradient("out= records none", x=x, out=out)
    ROTATE_OUT.call((x, signs, base, out), (block_size, inverse), backend)
    return out


def hadamard_quantize(
    x: Tensor,
    *,
    block_size: int | None = None,
    signs: Tensor | None = None,
    base: Tensor | None = None,
    group_size: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    pow2_scale: bool = False,
    backend: str = AUTO,
) -> tuple[Tensor, Tensor]:
    """`hadamard_rotate`, then quantisation of its result y in groups. There is no gradient.

    A group's scale is `max(amax(abs(y)), 1e-4) / qmax`, and q is `y / scale`, rounded to nearest
    even. y has been rounded to the dtype of x, as if the steps were separate.

    Args:
        x, block_size, signs, base, backend: as for `hadamard_rotate`.
        group_size: the columns that share a scale. It divides the width.
        dtype: `torch.float8_e4m3fn` (qmax is 448) or `torch.int8` (127).
        pow2_scale: whether scales are rounded up to powers of two.

    Returns:
        q, in the shape of x, and float32 scales `[..., width / group_size]`. A group that is not
        finite has a NaN scale, and its q is NaN, or 0 in int8.
    """
    _check_fixed(signs, base)
    options = (block_size, group_size, dtype, pow2_scale)
    return QUANTIZE.call((x, signs, base), options, backend)  # type: ignore[no-any-return]


def _check_fixed(signs: Tensor | None, base: Tensor | None) -> None:
    if signs is not None or base is not None:
        check_no_gradient("a rotation gives it none", signs=signs, base=base)


def _transform(x: Tensor, scale: float, **out: Tensor) -> Call:
    return Call({"x": x, **out}, padded_transform(x.shape[-1], scale))


def _rotate(
    x: Tensor,
    signs: Tensor | None,
    base: Tensor | None,
    block_size: int | None,
    inverse: bool,
    **out: Tensor,
) -> Call:
    transform = rotation(x.shape[-1], block_size, base, inverse)
    return Call({"x": x, "signs": signs, "base": base, **out}, transform)


def _quantize(
    x: Tensor, signs: Tensor | None, base: Tensor | None, block_size: int | None, *options: Any
) -> Call:
    return _rotate(x, signs, base, block_size, False)._replace(quantizer=Quantizer(*options))


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_quantize(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    group_size, dtype = rest[3:5]
    groups = (*x.shape[:-1], x.shape[-1] // group_size)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(groups, dtype=torch.float32)


def _axes(names: list[str], x: Tensor, *_: Any) -> Axes:
    rows = all_but(x.ndim - 1, x.ndim)
    labels: dict[str, Labels] = {"x": rows, "signs": [None], "base": [None, None], "out": rows}
    return Axes([labels[name] for name in names], [rows, rows])


def _save_transform(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.scale, ctx.family = inputs[1], family_of(inputs[2])


def _transform_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Sylvester's matrix is symmetric, and so is each of its leading squares."""
    return TRANSFORM.call((grad,), (ctx.scale,), ctx.family), None, None


def _save_rotate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, signs, base, block_size, inverse, backend = inputs
    ctx.save_for_backward(signs, base)
    ctx.options, ctx.family = (block_size, not inverse), family_of(backend)


def _rotate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A rotation's transpose is its inverse."""
    return ROTATE.call((grad, *ctx.saved_tensors), ctx.options, ctx.family), *[None] * 5


def _operator(name: str, schema: str, call: Callable[..., Call], **rest: Any) -> Operator[Problem]:
    return Operator(
        name,
        schema,
        table=dispatch.TABLE,
        describe=lambda *arguments: describe(call(*arguments)),
        reference=lambda *arguments: reference.results(call(*arguments)),
        axes=partial(_axes, tensor_names(schema)),
        **rest,
    )


_ROTATED = "Tensor x, Tensor? signs, Tensor? base"

TRANSFORM = _operator(
    "hadamard_transform",
    "(Tensor x, float scale, str backend) -> Tensor",
    _transform,
    check=checks.check_transform,
    fake=_fake,
    setup_context=_save_transform,
    backward=_transform_backward,
)
TRANSFORM_OUT = _operator(
    "hadamard_transform_out",
    "(Tensor x, Tensor(a!) out, float scale, str backend) -> ()",
    lambda x, out, scale: _transform(x, scale, out=out),
    check=checks.check_transform_out,
    fake=lambda *_: None,
    in_place=True,
)
ROTATE = _operator(
    "hadamard_rotate",
    f"({_ROTATED}, SymInt? block_size, bool inverse, str backend) -> Tensor",
    _rotate,
    check=checks.check_rotate,
    fake=_fake,
    setup_context=_save_rotate,
    backward=_rotate_backward,
)
ROTATE_OUT = _operator(
    "hadamard_rotate_out",
    f"({_ROTATED}, Tensor(a!) out, SymInt? block_size, bool inverse, str backend) -> ()",
    lambda x, signs, base, out, *options: _rotate(x, signs, base, *options, out=out),
    check=checks.check_rotate_out,
    fake=lambda *_: None,
    in_place=True,
)
QUANTIZE = _operator(
    "hadamard_quantize",
    f"({_ROTATED}, SymInt? block_size, SymInt group_size, ScalarType dtype, bool pow2_scale, "
    "str backend) -> (Tensor, Tensor)",
    _quantize,
    check=checks.check_quantize,
    fake=_fake_quantize,
    differentiable=False,
)
