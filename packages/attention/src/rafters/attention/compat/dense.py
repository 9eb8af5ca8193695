"""NATTEN's `attention`: no window, on `[B, L, H, D]`, or on sequences packed along L."""

from itertools import pairwise
from math import inf
from typing import Any

import torch
from torch import Tensor

from rafters.attention import ops
from rafters.attention.checks import check_same_dtype
from rafters.attention.compat.tuning import our_backend
from rafters.core.checks import check_tensor
from rafters.core.precision import accumulator_dtype

_INDEX_DTYPES = (torch.int32, torch.int64)


def attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, scale: float | None = None,
    seqlens_Q: Tensor | None = None, seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None, cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None, max_seqlen_KV: int | None = None, backend: str | None = None,
    q_tile_size: Any = None, kv_tile_size: Any = None,
    backward_q_tile_size: Any = None, backward_kv_tile_size: Any = None,
    backward_kv_splits: Any = None, backward_use_pt_reduction: bool = False,
    run_persistent_kernel: bool = True, kernel_schedule: Any = None, torch_compile: bool = False,
    return_lse: bool = False,
) -> Any:  # fmt: skip
    """It is PyTorch's, unless the lse is wanted. Under `is_causal`, query i sees keys 0 to i."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        check_same_dtype(name, x, query.dtype)
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; use [batch, tokens, heads, dim]")
    options = (is_causal, scale or None, our_backend(backend), return_lse)
    ends = cumulative_seqlen_Q, cumulative_seqlen_KV
    if seqlens_Q is not None or seqlens_KV is not None:
        ends = _cumulative("seqlens_Q", seqlens_Q), _cumulative("seqlens_KV", seqlens_KV)
    if ends[0] is not None or ends[1] is not None:
        results = _packed(query, key, value, *ends, options)
    elif max_seqlen_Q or max_seqlen_KV:
        raise ValueError("max_seqlen_Q and max_seqlen_KV need cumulative_seqlen_Q and _KV")
    else:
        results = _dense(query, key, value, *options)
    return results if return_lse else results[0]


def generate_varlen_parameters(
    query: Tensor, key: Tensor, value: Tensor,
    seqlens_Q: Any = None, seqlens_KV: Any = None,
) -> tuple[Any, Any, int, int]:  # fmt: skip
    """`cumulative_seqlen_Q` and `_KV`, then `max_seqlen_Q` and `_KV`."""
    if seqlens_Q is None and seqlens_KV is None:
        return None, None, 0, 0
    ends = _cumulative("seqlens_Q", seqlens_Q), _cumulative("seqlens_KV", seqlens_KV)
    return *ends, int(seqlens_Q.max()), int(seqlens_KV.max())


def _cumulative(name: str, lengths: Any) -> Tensor:
    return torch.nn.functional.pad(_checked_list(name, lengths).cumsum(0), (1, 0)).int()


def _checked_list(name: str, x: Any) -> Tensor:
    check_tensor(name, x, _INDEX_DTYPES)
    if x.ndim != 1 or len(x) == 0:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; use one axis, which is not empty")
    return x  # type: ignore[no-any-return]


def _lengths(name: str, ends: Any, x: Tensor) -> list[int]:
    """Of each sequence, and then of the tokens that follow the last."""
    bounds = [*_checked_list(name, ends).tolist(), x.shape[1]]
    if x.shape[0] != 1:
        raise ValueError(f"{name} needs the sequences packed in a batch of 1, not {x.shape[0]}")
    lengths = [end - start for start, end in pairwise(bounds)]
    if bounds[0] != 0 or min(lengths) < 0:
        raise ValueError(f"{name} is {bounds[:-1]}; it must rise from 0 to at most {x.shape[1]}")
    return lengths


def _packed(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Any, kv_ends: Any, options: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """One call for each sequence. Queries that belong to none see no key."""
    of_q = _lengths("cumulative_seqlen_Q", q_ends, q)
    of_kv = _lengths("cumulative_seqlen_KV", kv_ends, k)
    if len(of_q) != len(of_kv) or v.shape[:2] != k.shape[:2]:
        raise ValueError(
            f"cumulative_seqlen_Q has {len(of_q)} entries and cumulative_seqlen_KV {len(of_kv)}, "
            f"for key {tuple(k.shape)} and value {tuple(v.shape)}; each pair must agree"
        )
    keys, values = ([*x.split(of_kv, 1)[:-1], x[:, :0]] for x in (k, v))
    each = [_dense(*own, *options) for own in zip(q.split(of_q, 1), keys, values, strict=True)]
    return tuple(torch.cat(parts, 1) for parts in zip(*each, strict=True))


def _dense(
    q: Tensor, k: Tensor, v: Tensor,
    is_causal: bool, scale: float | None, backend: str, with_lse: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output, and the lse if it is wanted."""
    queries, keys = q.shape[1], k.shape[1]
    if queries == 0 or keys == 0:
        zero = sum(x[:, :0].sum() for x in (q, k, v))  # it gives them gradients of zero
        out = q.new_zeros(*q.shape[:-1], v.shape[-1]) + zero
        lse = q.new_full(q.shape[:-1], -inf, dtype=accumulator_dtype(q))
        return (out, lse)[: 1 + with_lse]
    if not with_lse:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
        return (out.transpose(1, 2).contiguous(),)

    options: dict[str, Any] = {"scale": scale, "backend": backend, "return_lse": True}
    if is_causal and queries > keys:  # the later queries see every key
        early = _dense(q[:, :keys], k, v, True, scale, backend, True)
        late = _dense(q[:, keys:], k, v, False, scale, backend, True)
        return tuple(torch.cat(pair, 1) for pair in zip(early, late, strict=True))
    if is_causal or queries == keys:
        k, v = k[:, :queries], v[:, :queries]
        return ops.na1d(q, k, v, queries, is_causal=is_causal, **options)  # type: ignore[no-any-return]
    # All keys are additional ones, beside a window whose one key is hidden.
    options |= {"additional_keys": k, "additional_values": v}
    k, v = (x.new_zeros(x.shape[2:]).expand(*q.shape[:2], -1, -1) for x in (k, v))
    hidden = q.new_zeros(q.shape[:2], dtype=torch.bool)
    return ops.na1d(q, k, v, 1, key_mask=hidden, **options)  # type: ignore[no-any-return]
