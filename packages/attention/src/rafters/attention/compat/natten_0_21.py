"""The functions and modules of NATTEN 0.21. As there, a `scale` of 0 means the default."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.attention import merge, modules, ops
from rafters.attention.checks import check_same_dtype
from rafters.attention.compat import tuning
from rafters.attention.ops import Bools, Ints
from rafters.attention.unfused.ops import natten_defaults
from rafters.core.checks import check_tensor

_VARIABLE_LENGTHS = [
    f"{name}_{side}"
    for name in ("seqlens", "cumulative_seqlen", "max_seqlen")
    for side in ("Q", "KV")
]


def _fused(rank: int) -> Callable[..., Any]:
    def na(
        query: Tensor, key: Tensor, value: Tensor, kernel_size: Ints,
        stride: Ints | None = 1, dilation: Ints | None = 1, is_causal: Bools | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None, additional_values: Tensor | None = None,
        attention_kwargs: Mapping[str, Any] | None = None, backend: str | None = None,
        *, return_lse: bool = False, **tiles: Any,
    ) -> Any:  # fmt: skip
        tuning.check_only_tunes(f"na{rank}d", tiles, tuning.OF_WINDOWS)
        tuning.check_only_tunes("attention_kwargs", attention_kwargs, ("backend", *tuning.OF_DENSE))
        tensors = (query, key, value, None, None, additional_keys, additional_values)
        step = 1 if stride is None else stride
        window = (kernel_size, step, *natten_defaults(dilation, is_causal))
        results = ops.attend(rank, tensors, window, scale or None, tuning.our_backend(backend))
        return results if return_lse else results[0]

    return na


na1d, na2d, na3d = map(_fused, (1, 2, 3))


def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, scale: float | None = None,
    *, backend: str | None = None, return_lse: bool = False, **rest: Any,
) -> Any:  # fmt: skip
    """Dense attention on `[B, L, H, D]`. It is PyTorch's, unless the lse is wanted."""
    for name in _VARIABLE_LENGTHS:
        if rest.pop(name, None) is not None:
            raise ValueError(f"{name} is not supported; pad the sequences to one length")
    tuning.check_only_tunes("attention", rest, tuning.OF_DENSE)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        check_same_dtype(name, x, query.dtype)
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; use [batch, tokens, heads, dim]")
    length = query.shape[1]
    if is_causal and length != key.shape[1]:
        raise ValueError(f"is_causal needs as many keys as queries: {length}, not {key.shape[1]}")
    if not return_lse:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale or None, enable_gqa=k.shape[1] != q.shape[1]
        ).transpose(1, 2).contiguous()  # fmt: skip

    options: dict[str, Any] = {"scale": scale or None, "backend": tuning.our_backend(backend)}
    if length == key.shape[1]:
        return ops.na1d(query, key, value, length, is_causal=is_causal, return_lse=True, **options)
    # All keys are additional ones, beside a window whose one key is hidden.
    k, v = (x.new_zeros(x.shape[2:]).expand(*query.shape[:2], -1, -1) for x in (key, value))
    hidden = query.new_zeros(query.shape[:2], dtype=torch.bool)
    options |= {"additional_keys": key, "additional_values": value}
    return ops.na1d(query, k, v, 1, key_mask=hidden, return_lse=True, **options)


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    return merge.merge_attentions(outputs, lse_tensors)


class _Layer(modules._NeighborhoodAttention):
    def __init__(
        self, embed_dim: int, num_heads: int, kernel_size: Ints,
        stride: Ints | None = 1, dilation: Ints | None = 1, is_causal: Bools | None = False,
        qkv_bias: bool = True, qk_scale: float | None = None, proj_drop: float = 0.0,
    ) -> None:  # fmt: skip
        spacing, causal = natten_defaults(dilation, is_causal)
        super().__init__(
            embed_dim, num_heads, kernel_size, stride=1 if stride is None else stride,
            dilation=spacing, is_causal=causal,
            qkv_bias=qkv_bias, qk_scale=qk_scale or None, proj_drop=proj_drop,
        )  # fmt: skip


class NeighborhoodAttention1D(_Layer):
    rank = 1


class NeighborhoodAttention2D(_Layer):
    rank = 2


class NeighborhoodAttention3D(_Layer):
    rank = 3
