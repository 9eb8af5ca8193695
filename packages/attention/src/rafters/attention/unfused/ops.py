"""The public functions, with the signatures that NATTEN had up to 0.17."""

from typing import Any

from torch import Tensor

from rafters.attention.ops import Bools, Ints, hashable
from rafters.attention.unfused.registration import AV, QK
from rafters.core.autocast import cast_down
from rafters.core.backend import AUTO


def natten_defaults(dilation: Any, is_causal: Any) -> tuple[Any, Any]:
    """NATTEN takes None for either, and NAT's models pass it."""
    return 1 if dilation is None else dilation, False if is_causal is None else is_causal


def _options(size: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    return hashable((size, *natten_defaults(dilation, is_causal)))


def scores(
    rank: int, q: Any, k: Any, rpb: Any, extra: Any, window: tuple[Any, ...], backend: str
) -> Tensor:
    q, k, extra = cast_down(q, k, extra)
    return QK[rank].call((q, k, rpb, extra), _options(*window), backend)  # type: ignore[no-any-return]


def weighted_sum(
    rank: int, attn: Any, v: Any, extra: Any, window: tuple[Any, ...], backend: str
) -> Tensor:
    return AV[rank].call(cast_down(attn, v, extra), _options(*window), backend)  # type: ignore[no-any-return]


def na1d_qk(
    query: Tensor, key: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_keys: Tensor | None = None, is_causal: Bools | None = False,
    rpb: Tensor | None = None, *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na2d_qk` on `[B, H, L, D]`."""
    window = (kernel_size, dilation, is_causal)
    return scores(1, query, key, rpb, additional_keys, window, backend)


def na1d_av(
    attn: Tensor, value: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_values: Tensor | None = None, is_causal: Bools | None = False,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na2d_av` on `[B, H, L, Dv]`."""
    window = (kernel_size, dilation, is_causal)
    return weighted_sum(1, attn, value, additional_values, window, backend)


def na2d_qk(
    query: Tensor, key: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_keys: Tensor | None = None, is_causal: Bools | None = False,
    rpb: Tensor | None = None, *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """Each query's product with each key in its window, unscaled.

    Args:
        query, key: `[B, H, *grid, D]`, with any strides.
        kernel_size, dilation, is_causal, rpb: as for `rafters.attention.na2d`.
        additional_keys: `[B, H, M, D]`, which every query sees.
        backend: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        Contiguous `[B, H, *grid, prod(kernel_size) + M]`. The slots run row-major from the window's
        first key, and the additional keys' follow. On a causal axis the spare slots come last, and
        hold -inf.
    """
    window = (kernel_size, dilation, is_causal)
    return scores(2, query, key, rpb, additional_keys, window, backend)


def na2d_av(
    attn: Tensor, value: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_values: Tensor | None = None, is_causal: Bools | None = False,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """Each query's sum of the values in its window, weighted by `attn`.

    Args:
        attn: in the slots of `na2d_qk`'s result and the dtype of `value`. Spare slots are not read.
        value: `[B, H, *grid, Dv]`, with any strides.
        additional_values: `[B, H, M, Dv]`.
        kernel_size, dilation, is_causal, backend: as for `na2d_qk`.

    Returns:
        Contiguous `[B, H, *grid, Dv]`.
    """
    window = (kernel_size, dilation, is_causal)
    return weighted_sum(2, attn, value, additional_values, window, backend)


def na3d_qk(
    query: Tensor, key: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_keys: Tensor | None = None, is_causal: Bools | None = False,
    rpb: Tensor | None = None, *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na2d_qk` on `[B, H, T, Y, X, D]`."""
    window = (kernel_size, dilation, is_causal)
    return scores(3, query, key, rpb, additional_keys, window, backend)


def na3d_av(
    attn: Tensor, value: Tensor, kernel_size: Ints, dilation: Ints | None = 1,
    additional_values: Tensor | None = None, is_causal: Bools | None = False,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na2d_av` on `[B, H, T, Y, X, Dv]`."""
    window = (kernel_size, dilation, is_causal)
    return weighted_sum(3, attn, value, additional_values, window, backend)
