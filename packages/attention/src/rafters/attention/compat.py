"""The calls of other libraries. They take heads first, `[B, H, *grid, D]`, and apply no scale."""

from torch import Tensor

from rafters.attention.ops import Ints, attend
from rafters.core.backend import AUTO
from rafters.core.checks import check_tensor

__all__ = ["natten1d", "natten2d"]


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
        check_tensor(name, x)
        if x.ndim != rank + 3:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; natten{rank}d takes {rank + 3} axes: "
                f"[batch, heads, {rank} of the grid, dim]"
            )
    tensors = (q.movedim(1, -2), k.movedim(1, -2), v.movedim(1, -2), None, None, None, None)
    out, _ = attend(rank, tensors, (kernel_size, 1, 1, False), 1.0, backend, heads_first=True)
    return out.movedim(-2, 1)
