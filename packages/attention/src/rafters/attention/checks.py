"""Argument checks. Each error names the argument, the axis and the numbers."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rafters.core.checks import check_tensor, checked_finite, is_outside
from rafters.core.plan_cache import Options
from rafters.core.precision import accumulator_dtype
from rafters.core.tracing import guard_or_false

MAX_DIM = 512


def as_tuple(value: Any) -> Any:
    """If it is a sequence, such as a config library's list or an array. Otherwise it stays."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return (
        tuple(value)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes)
        else value
    )


def per_axis(name: str, value: Any, rank: int, kind: type = int) -> tuple[Any, ...]:
    """From one value, or one for each axis. `kind` is int or bool."""
    value = as_tuple(value)
    values = value if isinstance(value, tuple) else (value,) * rank
    for x in values:
        is_int = isinstance(x, (numbers.Integral, torch.SymInt)) and not isinstance(x, bool)
        if not (is_int if kind is int else isinstance(x, bool)):
            raise TypeError(
                f"{name} must be one {kind.__name__}, or one for each of {rank} axes; got {value!r}"
            )
    if len(values) != rank:
        raise ValueError(f"{name}={value!r} has {len(values)} values, and the grid has {rank} axes")
    return tuple(x if isinstance(x, (int, torch.SymInt)) else int(x) for x in values)


def checked_window(rank: int, size: Any, stride: Any, dilation: Any, causal: Any) -> Options:
    """All that holds for any grid."""
    named = {"kernel_size": size, "stride": stride, "dilation": dilation}
    options = {name: per_axis(name, value, rank) for name, value in named.items()}
    for axis in range(rank):
        for name, values in options.items():
            if guard_or_false(values[axis] < 1):
                raise ValueError(f"{name} is {values[axis]} on axis {axis}; it must be at least 1")
        step, most = options["stride"][axis], options["kernel_size"][axis]
        if guard_or_false(step > most):
            raise ValueError(
                f"stride is {step} on axis {axis}; it can be at most kernel_size, which is {most}"
            )
    return (*options.values(), per_axis("is_causal", causal, rank, bool))


def checked_wrap(wrap: Any, causal: Sequence[bool]) -> tuple[bool, ...]:
    """All that holds for any grid."""
    wraps = per_axis("wrap", wrap, len(causal), bool)
    for axis, is_causal in enumerate(causal):
        if wraps[axis] and is_causal:
            raise ValueError(f"wrap and is_causal are both True on axis {axis}; use at most one")
    return wraps


def _check_wrapped_axis(axis: int, length: int, size: int, stride: int, dilation: int) -> None:
    if guard_or_false(size * dilation > length):
        raise ValueError(
            f"wrap is True on axis {axis}, where the window would overlap itself: "
            f"kernel_size {size} x dilation {dilation} needs {size * dilation} tokens, "
            f"and the grid has {length}"
        )
    if guard_or_false(length % (dilation * stride) != 0):
        raise ValueError(
            f"wrap is True on axis {axis}, so its length must be a multiple of dilation {dilation} "
            f"x stride {stride}; the grid has {length}"
        )


def check_fit(grid: Sequence[int], size: Sequence[int], dilation: Sequence[int]) -> None:
    for axis, length in enumerate(grid):
        needed = size[axis] * dilation[axis]
        if guard_or_false(needed > length):
            raise ValueError(
                f"the window does not fit on axis {axis}: kernel_size {size[axis]} x dilation "
                f"{dilation[axis]} needs {needed} tokens, and the grid has {length}. "
                "Use a smaller window, or pad the grid"
            )


def check_bias(rpb: Any, heads: int, size: Sequence[int], q: torch.Tensor) -> None:
    if rpb is not None:
        check_tensor("rpb", rpb)
        table = (heads, *[2 * side - 1 for side in size])
        check_like("rpb", rpb, table, "[heads, 2 * kernel_size - 1 on each axis]", q)


def check_heads_first(name: str, x: Any, rank: int, call: str) -> None:
    check_tensor(name, x)
    if x.ndim != rank + 3:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; {call} takes {rank + 3} axes: "
            f"[batch, heads, {rank} of the grid, dim]"
        )


def check_forward(rank: int, *arguments: Any) -> Options:
    """Only the operators for wrapped axes have `wrap`, as their last option."""
    q, k, v, rpb, mask, extra_k, extra_v, *window = arguments[:11]
    scale, heads_first, *wrap = arguments[11:]
    _check_tokens(rank, q, k, v)
    size, stride, dilation, causal = checked_window(rank, *window)
    if wrap:
        wrap = [checked_wrap(wrap[0], causal)]
        for axis, wraps in enumerate(wrap[0]):
            if wraps:
                _check_wrapped_axis(
                    axis, q.shape[1 + axis], size[axis], stride[axis], dilation[axis]
                )
    check_bias(rpb, q.shape[-2], size, q)
    if mask is not None:
        check_tensor("key_mask", mask, (torch.bool,))
        check_like("key_mask", mask, q.shape[:-2], "[batch, *grid]", q)
    _check_additional(k, v, extra_k, extra_v)
    scale = None if scale is None else checked_finite("scale", scale)
    return size, stride, dilation, causal, scale, heads_first, *wrap


def check_backward(rank: int, *arguments: Any) -> Options:
    tensors, (out, lse, grad, grad_lse), options = arguments[:7], arguments[7:11], arguments[11:]
    heads_first, needs_drpb, *wrap = options[5:]
    checked = check_forward(rank, *tensors, *options[:5], False, *wrap)
    q, _, v, rpb = tensors[:4]
    for name, x in (("out", out), ("grad", grad)):
        check_same_dtype(name, x, q.dtype)
        check_like(name, x, (*q.shape[:-1], v.shape[-1]), "that of the output", q)
    for name, x in (("lse", lse), ("grad_lse", lse if grad_lse is None else grad_lse)):
        check_same_dtype(name, x, accumulator_dtype(q))
        check_like(name, x, q.shape[:-1], "[batch, *grid, heads]", q)
    if needs_drpb and rpb is None:
        raise ValueError("needs_drpb=True, and there is no rpb")
    return (*checked[:5], per_axis("heads_first", heads_first, 3, bool), needs_drpb, *checked[6:])


def _check_tokens(rank: int, q: Any, k: Any, v: Any) -> None:
    for name, x in (("query", q), ("key", k), ("value", v)):
        check_tensor(name, x)
        check_same_dtype(name, x, q.dtype)
        if x.ndim != rank + 3:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; na{rank}d takes {rank + 3} axes: "
                f"[batch, {rank} of the grid, heads, dim]"
            )
    if is_outside(q.shape[-1], 1, MAX_DIM):
        raise ValueError(f"query has a head dim of {q.shape[-1]}; use 1 to {MAX_DIM}")
    if guard_or_false(v.shape[-1] < 1):
        raise ValueError("value has a head dim of 0; use at least 1")
    heads, key_heads = q.shape[-2], k.shape[-2]
    check_like("key", k, (*q.shape[:-2], key_heads, q.shape[-1]), "query's but for the heads", q)
    check_like("value", v, (*k.shape[:-1], v.shape[-1]), "key's but for the head dim", q)
    if guard_or_false(heads != key_heads) and (
        guard_or_false(key_heads == 0) or guard_or_false(heads % key_heads != 0)
    ):
        raise ValueError(
            f"query has {heads} heads and key has {key_heads} (axis {rank + 1}); "
            "key's must divide query's"
        )


def _check_additional(k: Any, v: Any, extra_k: Any, extra_v: Any) -> None:
    if (extra_k is None) != (extra_v is None):
        absent = "additional_keys" if extra_k is None else "additional_values"
        raise ValueError(f"{absent} is None; give both additional_keys and additional_values")
    if extra_k is None:
        return
    for name, x, like in (("additional_keys", extra_k, k), ("additional_values", extra_v, v)):
        check_tensor(name, x)
        check_same_dtype(name, x, k.dtype)
        count = extra_k.shape[1] if extra_k.ndim > 1 else 1
        shape = (k.shape[0], count, *like.shape[-2:])
        check_like(name, x, shape, "[batch, tokens, key heads, dim]", k)


def check_same_dtype(name: str, x: torch.Tensor, dtype: torch.dtype, anchor: str = "query") -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} is {x.dtype}; with this {anchor} it must be {dtype}")


def check_like(
    name: str,
    x: torch.Tensor,
    shape: Sequence[int],
    meaning: str,
    first: torch.Tensor,
    anchor: str = "query",
) -> None:
    if x.device != first.device:
        raise ValueError(f"{name} is on {x.device} and {anchor} is on {first.device}")
    if x.ndim != len(shape):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {meaning}: {tuple(shape)}")
    for axis in range(x.ndim):
        if guard_or_false(x.shape[axis] != shape[axis]):
            raise ValueError(
                f"{name} has {x.shape[axis]} on axis {axis} of its shape {tuple(x.shape)}; "
                f"it must be {meaning}: {tuple(shape)}"
            )
