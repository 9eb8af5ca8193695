"""Argument checks. The tensors are heads first."""

from typing import Any

from torch import Tensor

from rafters.attention.checks import (
    check_bias,
    check_fit,
    check_heads_first,
    check_like,
    check_same_dtype,
    checked_window,
)
from rafters.attention.unfused.reference import scores_shape
from rafters.core.checks import check_tensor
from rafters.core.plan_cache import Options
from rafters.core.tracing import guard_or_false

_SLOTS = "[batch, heads, *grid, the window's keys + the additional ones]"


def check_qk(rank: int, q: Any, k: Any, rpb: Any, extra: Any, *window: Any) -> Options:
    checked = _checked_window(rank, f"na{rank}d_qk", "query", q, *window)
    _check_beside("key", k, q.shape, "query's", "query", q)
    check_bias(rpb, q.shape[1], checked[0], q)
    _check_additional("additional_keys", extra, "query", q)
    return checked


def check_av(rank: int, attn: Any, v: Any, extra: Any, *window: Any) -> Options:
    checked = _checked_window(rank, f"na{rank}d_av", "value", v, *window)
    _check_additional("additional_values", extra, "value", v)
    _check_beside("attn", attn, scores_shape(v, extra, checked[0]), _SLOTS, "value", v)
    return checked


def check_qk_backward(rank: int, *arguments: Any) -> Options:
    q, k, rpb, extra, grad, *window, needs_drpb = arguments
    checked = check_qk(rank, q, k, rpb, extra, *window)
    _check_beside("grad", grad, scores_shape(k, extra, checked[0]), _SLOTS, "query", q)
    if needs_drpb and rpb is None:
        raise ValueError("needs_drpb=True, and there is no rpb")
    return (*checked, needs_drpb)


def check_av_backward(rank: int, attn: Any, v: Any, extra: Any, grad: Any, *window: Any) -> Options:
    checked = check_av(rank, attn, v, extra, *window)
    _check_beside("grad", grad, v.shape, "value's", "value", v)
    return checked


def _checked_window(
    rank: int, call: str, name: str, x: Any, size: Any, dilation: Any, causal: Any
) -> Options:
    check_heads_first(name, x, rank, call)
    if guard_or_false(x.shape[-1] < 1):
        raise ValueError(f"{name} has a head dim of 0; use at least 1")
    size, _, dilation, causal = checked_window(rank, size, 1, dilation, causal)
    check_fit(x.shape[2:-1], size, dilation)
    return size, dilation, causal


def _check_additional(name: str, extra: Any, anchor: str, x: Tensor) -> None:
    if extra is not None:
        check_tensor(name, extra)
        check_same_dtype(name, extra, x.dtype, anchor)
        count_additional(name, extra, x, anchor)


def count_additional(name: str, extra: Tensor | None, x: Tensor, anchor: str = "query") -> int:
    """Raises unless their shape suits `x`."""
    if extra is None:
        return 0
    count = extra.shape[2] if extra.ndim > 2 else 1
    shape = (*x.shape[:2], count, x.shape[-1])
    check_like(name, extra, shape, "[batch, heads, tokens, dim]", x, anchor)
    return count


def _check_beside(name: str, x: Any, shape: Any, meaning: str, anchor: str, first: Tensor) -> None:
    check_tensor(name, x)
    check_same_dtype(name, x, first.dtype, anchor)
    check_like(name, x, shape, meaning, first, anchor)
