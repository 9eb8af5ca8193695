"""Neighborhood attention layers. Their parameters have NATTEN's names, so its checkpoints load."""

import numbers
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rafters.attention.checks import MAX_DIM, checked_window, checked_wrap
from rafters.attention.ops import Bools, Ints, attend
from rafters.core.backend import AUTO
from rafters.core.checks import check_tensor, checked_finite
from rafters.core.operator import is_distributed
from rafters.core.tracing import guard_or_false


class _NeighborhoodAttention(nn.Module):
    rank: ClassVar[int]
    rpb: nn.Parameter | None
    wrap: Bools = False  # also of a module that was pickled without it

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: Ints,
        *,
        stride: Ints = 1,
        dilation: Ints = 1,
        is_causal: Bools = False,
        wrap: Bools = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        rel_pos_bias: bool = False,
        backend: str = AUTO,
    ) -> None:
        """The window arguments and `backend` are those of `na2d`, and `qk_scale` is its `scale`.

        Args:
            embed_dim: the channels of the input and the output.
            num_heads: must divide `embed_dim`.
            qkv_bias: whether the projection to queries, keys and values has a bias.
            proj_drop: the dropout after the output's projection.
            rel_pos_bias: whether to train a relative position bias, `rpb`.
        """
        super().__init__()
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.head_dim = _head_dim(embed_dim, num_heads)
        window = checked_window(self.rank, kernel_size, stride, dilation, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal = window
        if any(wraps := checked_wrap(wrap, self.is_causal)):
            self.wrap = wraps
        self.scale = (
            self.head_dim**-0.5 if qk_scale is None else checked_finite("qk_scale", qk_scale)
        )
        self.backend = backend

        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        table = (num_heads, *(2 * side - 1 for side in self.kernel_size))
        self.register_parameter("rpb", nn.Parameter(torch.empty(table)) if rel_pos_bias else None)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `rpb` anew. The projections have their own method."""
        if self.rpb is not None:
            nn.init.trunc_normal_(self.rpb, std=0.02)

    def forward(self, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """`x` is `[B, *grid, embed_dim]`. False in `key_mask`, `[B, *grid]`, hides a token."""
        check_tensor("x", x)
        if x.ndim != self.rank + 2 or guard_or_false(x.shape[-1] != self.embed_dim):
            raise ValueError(
                f"x has shape {tuple(x.shape)}; this layer takes {self.rank + 2} axes: "
                f"[batch, {self.rank} of the grid, {self.embed_dim} channels]"
            )
        qkv = _project(self.qkv, x, 3 * self.embed_dim)
        # DTensor's gradient of `unbind` misplaces a shard if the axis is negative.
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(x.ndim - 1)
        out = _project(self.proj, self._attend(q, k, v, key_mask).flatten(-2), self.embed_dim)
        result: Tensor = self.proj_drop(out)
        return result

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        tensors = (q, k, v, self.rpb, key_mask, None, None)
        return attend(self.rank, tensors, self._window(), self.scale, self.backend, self.wrap)[0]

    def _window(self) -> tuple[Any, ...]:
        return self.kernel_size, self.stride, self.dilation, self.is_causal

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        """Without `strict`, the bias would be dropped unseen, and the model be another."""
        if self.rpb is None and f"{prefix}rpb" in state_dict:
            warnings.warn(
                f"the checkpoint has {prefix}rpb, and this layer has no bias to load it into. Pass "
                "rel_pos_bias=True, or for code that was written for NATTEN 0.14, use api='0.14'",
                stacklevel=2,
            )
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def extra_repr(self) -> str:
        names = ("num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal", "wrap")
        shown = [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([*shown, f"rel_pos_bias={self.rpb is not None}"])


def _project(layer: nn.Module, x: Any, width: int) -> Any:
    if is_distributed(x) and any(p.is_shard() and 0 < p.dim < x.ndim - 1 for p in x.placements):
        from rafters.core.distributed import call_on_rows

        return call_on_rows(layer, x, width)
    return layer(x)


def _head_dim(embed_dim: int, num_heads: int) -> int:
    for name, value in (("embed_dim", embed_dim), ("num_heads", num_heads)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int, got {value!r}")
    if num_heads < 1 or embed_dim % num_heads or not 1 <= embed_dim // num_heads <= MAX_DIM:
        raise ValueError(
            f"num_heads={num_heads} must divide embed_dim={embed_dim} into heads of 1 to "
            f"{MAX_DIM} channels"
        )
    return embed_dim // num_heads


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """Projects `[B, L, C]` to queries, keys and values, runs `na1d`, and projects the result."""

    rank = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """Projects `[B, Y, X, C]` to queries, keys and values, runs `na2d`, and projects the result."""

    rank = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """Projects `[B, T, Y, X, C]` to queries, keys and values, runs `na3d`, and projects back."""

    rank = 3
