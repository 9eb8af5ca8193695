"""The functions and modules of NATTEN 0.21. As there, a `scale` of 0 means the default."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rafters.attention import merge, ops
from rafters.attention.compat import dense, tuning
from rafters.attention.compat.layers import Layer
from rafters.attention.compat.naming import RANKS, published
from rafters.attention.ops import Bools, Ints
from rafters.attention.unfused.ops import natten_defaults
from rafters.core.checks import check_tensor


def _fused(rank: int | None) -> Any:
    """Without a rank, it takes that of the query's grid."""

    def na(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints,
        stride: Ints | None = 1, dilation: Ints | None = 1, is_causal: Bools | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None,
        attention_kwargs: Mapping[str, Any] | None = None, backend: str | None = None,
        q_tile_shape: Any = None, kv_tile_shape: Any = None,
        backward_q_tile_shape: Any = None, backward_kv_tile_shape: Any = None,
        backward_kv_splits: Any = None, backward_use_pt_reduction: bool = False,
        run_persistent_kernel: bool = True, kernel_schedule: Any = None,
        torch_compile: bool = False, return_lse: bool = False,
    ) -> Any:  # fmt: skip
        tuning.check_only_tunes("attention_kwargs", attention_kwargs, tuning.OF_DENSE)
        tensors = (query, key, value, None, None, additional_keys, additional_values)
        window = (
            kernel_size,
            1 if stride is None else stride,
            *natten_defaults(dilation, is_causal),
        )
        own = rank or _rank_of(query)
        results = ops.attend(own, tensors, window, scale or None, tuning.our_backend(backend))
        return results if return_lse else results[0]

    return na


def _rank_of(query: Tensor) -> int:
    check_tensor("query", query)
    if query.ndim - 3 not in RANKS:
        raise ValueError(
            f"query has shape {tuple(query.shape)}; use [batch, 1 to 3 of the grid, heads, dim]"
        )
    return query.ndim - 3


published(
    __name__,
    {
        **{f"na{rank}d": _fused(rank) for rank in RANKS},
        "neighborhood_attention_generic": _fused(None),
        "attention": dense.attention,  # where earlier pickles look for it
    },
)


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    return merge.merge_attentions(outputs, lse_tensors)


class NeighborhoodAttentionGeneric(Layer):
    def __init__(
        self, na_dim: int, embed_dim: int, num_heads: int, kernel_size: Ints,
        stride: Ints | None = 1, dilation: Ints | None = 1, is_causal: Bools | None = False,
        qkv_bias: bool = True, qk_scale: float | None = None, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        if na_dim not in RANKS:
            raise ValueError(f"na_dim={na_dim!r} is out of range; use 1, 2 or 3")
        self.na_dim, self.expected_input_tensor_rank = na_dim, na_dim + 2
        spacing, causal = natten_defaults(dilation, is_causal)
        super().__init__(
            embed_dim, num_heads, kernel_size, stride=1 if stride is None else stride,
            dilation=spacing, is_causal=causal,
            qkv_bias=qkv_bias, qk_scale=qk_scale or None, proj_drop=proj_drop,
        )  # fmt: skip

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.na_dim


class _Layer(NeighborhoodAttentionGeneric):
    def __init__(
        self, embed_dim: int, num_heads: int, kernel_size: Ints,
        stride: Ints | None = 1, dilation: Ints | None = 1, is_causal: Bools | None = False,
        qkv_bias: bool = True, qk_scale: float | None = None, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        window = (kernel_size, stride, dilation, is_causal)
        super().__init__(self.rank, embed_dim, num_heads, *window, qkv_bias, qk_scale, proj_drop)


class NeighborhoodAttention1D(_Layer):
    rank = 1


class NeighborhoodAttention2D(_Layer):
    rank = 2


class NeighborhoodAttention3D(_Layer):
    rank = 3
