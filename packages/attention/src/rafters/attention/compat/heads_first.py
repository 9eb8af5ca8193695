"""e_natten's fused calls, and the oldest names of NATTEN's unfused ones."""

from torch import Tensor

from rafters.attention.checks import check_heads_first
from rafters.attention.ops import Ints, attend
from rafters.attention.unfused.ops import scores, weighted_sum
from rafters.core.backend import AUTO


def natten1d(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: Ints = 7, *, backend: str = AUTO
) -> Tensor:
    """e_natten's fused call on `[B, H, L, D]`. The result is contiguous."""
    return _fused(1, q, k, v, kernel_size, backend)


def natten2d(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: Ints = 7, *, backend: str = AUTO
) -> Tensor:
    """e_natten's fused call on `[B, H, Y, X, D]`. The result is contiguous."""
    return _fused(2, q, k, v, kernel_size, backend)


def _fused(rank: int, q: Tensor, k: Tensor, v: Tensor, kernel_size: Ints, backend: str) -> Tensor:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_heads_first(name, x, rank, f"natten{rank}d")
    tensors = (q.movedim(1, -2), k.movedim(1, -2), v.movedim(1, -2), None, None, None, None)
    out, _ = attend(rank, tensors, (kernel_size, 1, 1, False), 1.0, backend, heads_first=True)
    return out.movedim(-2, 1)


def natten1dqk(
    q: Tensor, k: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na1d_qk` without a bias."""
    return scores(1, q, k, None, None, (kernel_size, dilation, False), backend)


def natten1dqkrpb(
    q: Tensor, k: Tensor, rpb: Tensor | None, kernel_size: Ints, dilation: Ints | None,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na1d_qk` with a bias."""
    return scores(1, q, k, rpb, None, (kernel_size, dilation, False), backend)


def natten1dav(
    attn: Tensor, v: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na1d_av`."""
    return weighted_sum(1, attn, v, None, (kernel_size, dilation, False), backend)


def natten2dqk(
    q: Tensor, k: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na2d_qk` without a bias."""
    return scores(2, q, k, None, None, (kernel_size, dilation, False), backend)


def natten2dqkrpb(
    q: Tensor, k: Tensor, rpb: Tensor | None, kernel_size: Ints, dilation: Ints | None,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na2d_qk` with a bias."""
    return scores(2, q, k, rpb, None, (kernel_size, dilation, False), backend)


def natten2dav(
    attn: Tensor, v: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na2d_av`."""
    return weighted_sum(2, attn, v, None, (kernel_size, dilation, False), backend)


def natten3dqk(
    q: Tensor, k: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na3d_qk` without a bias."""
    return scores(3, q, k, None, None, (kernel_size, dilation, False), backend)


def natten3dqkrpb(
    q: Tensor, k: Tensor, rpb: Tensor | None, kernel_size: Ints, dilation: Ints | None,
    *, backend: str = AUTO,
) -> Tensor:  # fmt: skip
    """`na3d_qk` with a bias."""
    return scores(3, q, k, rpb, None, (kernel_size, dilation, False), backend)


def natten3dav(
    attn: Tensor, v: Tensor, kernel_size: Ints, dilation: Ints | None, *, backend: str = AUTO
) -> Tensor:
    """`na3d_av`."""
    return weighted_sum(3, attn, v, None, (kernel_size, dilation, False), backend)
