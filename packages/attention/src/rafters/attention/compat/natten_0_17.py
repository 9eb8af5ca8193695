"""The fused functions and the modules of NATTEN 0.17. As there, a `scale` of 0 is the default."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from rafters.attention import modules
from rafters.attention.compat.tuning import check_only_tunes
from rafters.attention.ops import Bools, Ints, attend
from rafters.attention.unfused.ops import natten_defaults, scores, weighted_sum
from rafters.core.backend import AUTO


def _fused(rank: int) -> Callable[..., Tensor]:
    def na(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints,
        dilation: Ints | None = 1, is_causal: Bools | None = False,
        rpb: Tensor | None = None, scale: float | None = None,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None,
        xformers_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:  # fmt: skip
        check_only_tunes("xformers_kwargs", xformers_kwargs, ("op",))
        tensors = (query, key, value, rpb, None, additional_keys, additional_values)
        window = (kernel_size, 1, *natten_defaults(dilation, is_causal))
        return attend(rank, tensors, window, scale or None, AUTO)[0]

    return na


na1d, na2d, na3d = map(_fused, (1, 2, 3))


class _Layer(modules._NeighborhoodAttention):
    def __init__(
        self, dim: int, num_heads: int, kernel_size: Ints,
        dilation: Ints | None = 1, is_causal: Bools | None = False, rel_pos_bias: bool = False,
        qkv_bias: bool = True, qk_scale: float | None = None,
        attn_drop: float = 0.0, proj_drop: float = 0.0, use_experimental_ops: bool = False,
        *, bias: bool = False,
    ) -> None:  # fmt: skip
        """`bias` is the name that `rel_pos_bias` had before 0.17."""
        spacing, causal = natten_defaults(dilation, is_causal)
        super().__init__(
            dim, num_heads, kernel_size, dilation=spacing, is_causal=causal, qkv_bias=qkv_bias,
            qk_scale=qk_scale or None, proj_drop=proj_drop, rel_pos_bias=rel_pos_bias or bias,
        )  # fmt: skip
        self.attn_drop_rate, self.attn_drop = attn_drop, nn.Dropout(attn_drop)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """Dropout needs the weights in memory, so it takes the unfused operators."""
        if not (self.attn_drop.training and self.attn_drop.p):
            return super()._attend(q, k, v, key_mask)
        if key_mask is not None:
            raise ValueError(f"key_mask needs attn_drop=0, not {self.attn_drop.p}")
        q, k, v = (x.movedim(-2, 1) for x in (q, k, v))
        window = (self.kernel_size, self.dilation, self.is_causal)
        logits = scores(self.rank, q * self.scale, k, self.rpb, None, window, self.backend)
        weights = self.attn_drop(logits.softmax(-1))
        return weighted_sum(self.rank, weights, v, None, window, self.backend).movedim(1, -2)


class NeighborhoodAttention1D(_Layer):
    rank = 1


class NeighborhoodAttention2D(_Layer):
    rank = 2


class NeighborhoodAttention3D(_Layer):
    rank = 3
