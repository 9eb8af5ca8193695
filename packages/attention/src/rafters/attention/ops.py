"""The public functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rafters.attention.checks import as_tuple
from rafters.attention.registration import FORWARD, WRAPPED
from rafters.core.autocast import cast_down
from rafters.core.backend import AUTO
from rafters.core.torch_private import is_any_autocast_enabled

Ints = int | Sequence[int]
Bools = bool | Sequence[bool]

_HASHABLE = (int, bool, tuple)


def na1d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    is_causal: Bools = False,
    wrap: Bools = False,
    scale: float | None = None,
    rpb: Tensor | None = None,
    key_mask: Tensor | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    return_lse: bool = False,
    backend: str = AUTO,
) -> Any:
    """Neighborhood attention over a sequence, `[B, L, H, D]`. The arguments are `na2d`'s."""
    tensors = (query, key, value, rpb, key_mask, additional_keys, additional_values)
    results = attend(1, tensors, (kernel_size, stride, dilation, is_causal), scale, backend, wrap)
    return results if return_lse else results[0]


def na2d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    is_causal: Bools = False,
    wrap: Bools = False,
    scale: float | None = None,
    rpb: Tensor | None = None,
    key_mask: Tensor | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    return_lse: bool = False,
    backend: str = AUTO,
) -> Any:
    """Each query attends to a window of keys around it, which shifts inward at the borders.

    The five window arguments take one value, or one for each axis of the grid.

    Args:
        query: `[B, *grid, H, D]`, with any strides. D is 1 to 512.
        key: `[B, *grid, Hkv, D]`. Query head h reads key head `h // (H // Hkv)`.
        value: `[B, *grid, Hkv, Dv]`. Dv has no limit.
        kernel_size: the window's side: odd, even or 1. A shorter axis is seen whole.
        stride: how many neighbouring queries share a window, up to `kernel_size`.
        dilation: the distance between a window's keys.
        is_causal: whether a query sees no key after itself on that axis.
        wrap: whether the axis is a ring, as longitude is, so that windows cross its ends. It must
            be a multiple of `dilation * stride`, at least `dilation * kernel_size`, and not causal.
        scale: multiplies the logits. None means `D ** -0.5`.
        rpb: a trainable bias `[H, 2 * kernel_size - 1 on each axis]`, added after scaling. Its
            index is `(key - query) / dilation + kernel_size - 1`. It may have its own dtype.
        key_mask: boolean `[B, *grid]`; False hides a key. A query left without keys gives zeros.
        additional_keys: `[B, M, Hkv, D]`, which every query sees, in the same softmax.
        additional_values: `[B, M, Hkv, Dv]`.
        return_lse: whether to return `(output, lse)`. The lse is the natural logarithm of the
            softmax's denominator: float32 `[B, *grid, H]`, differentiable, -inf without keys.
        backend: `"auto"`, a family (`"cuda"`, `"triton"`, `"torch"`), or one of
            `rafters.core.backends("na2d")`. One that cannot serve the input raises ValueError.

    Returns:
        The output: contiguous `[B, *grid, H, Dv]`.
    """
    tensors = (query, key, value, rpb, key_mask, additional_keys, additional_values)
    results = attend(2, tensors, (kernel_size, stride, dilation, is_causal), scale, backend, wrap)
    return results if return_lse else results[0]


def na3d(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    dilation: Ints = 1,
    is_causal: Bools = False,
    wrap: Bools = False,
    scale: float | None = None,
    rpb: Tensor | None = None,
    key_mask: Tensor | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    return_lse: bool = False,
    backend: str = AUTO,
) -> Any:
    """Neighborhood attention over a volume, `[B, T, Y, X, H, D]`. The arguments are `na2d`'s."""
    tensors = (query, key, value, rpb, key_mask, additional_keys, additional_values)
    results = attend(3, tensors, (kernel_size, stride, dilation, is_causal), scale, backend, wrap)
    return results if return_lse else results[0]


def attend(
    rank: int,
    tensors: tuple[Any, ...],
    window: tuple[Any, ...],
    scale: float | None,
    backend: str,
    wrap: Bools = False,
    heads_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and the lse. `heads_first` is the output's order in memory."""
    if is_any_autocast_enabled():  # the bias keeps its precision
        q, k, v, *extra = cast_down(*tensors[:3], *tensors[5:])
        tensors = (q, k, v, *tensors[3:5], *extra)
    options = (*hashable(window), scale, heads_first)
    operator = FORWARD[rank]
    if wrap is not False:
        operator, options = WRAPPED[rank], (*options, as_tuple(wrap))
    return operator.call(tensors, options, backend)  # type: ignore[no-any-return]


def hashable(window: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x if type(x) in _HASHABLE else as_tuple(x) for x in window])
