"""The "torch" backend, which is the definition: masked dense attention, on tiles of queries.

The backward forms each tile's scores again. Inside, tensors are heads first, and each query head
has its own copy of its key head.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from rafters.attention.problem import dense_strides, scale_of, windows_of
from rafters.attention.tiles import (
    Chunk,
    Tiling,
    add_to_table,
    arithmetic,
    as_rows,
    batched_like_all,
    from_table,
    join_runs,
)
from rafters.core.autocast import without_autocast
from rafters.core.precision import accumulator_dtype

PerAxis = Sequence[int]


class _Images:
    """A run of images, as [b, h, tokens, d] in the dtype of the arithmetic."""

    def __init__(self, run: slice, tensors: Sequence[Any]) -> None:
        q, k, v, rpb, mask, extra_k, extra_v = tensors
        self._run, self._dtype, self._heads = run, arithmetic(q), q.shape[-2]
        self.q, self.k, self.v = self.rows(q), self.rows(k), self.rows(v)
        self.table = None if rpb is None else rpb.to(self._dtype)
        self.extra = None if extra_k is None else (self.rows(extra_k), self.rows(extra_v))
        self.shown = None if mask is None else as_rows(mask[run][:, None, ..., None], torch.bool)
        if self.shown is not None:  # a hidden key has no effect, even if it holds NaN
            self.k, self.v = self.k.where(self.shown, 0), self.v.where(self.shown, 0)

    def rows(self, x: Tensor) -> Tensor:
        """From `[B, *grid, H or Hkv, D]`."""
        x = x[self._run].movedim(-2, 1)
        if x.shape[1] != self._heads:
            x = x.repeat_interleave(self._heads // x.shape[1], 1)
        return as_rows(x, self._dtype)


class _Softmax:
    """The attention weights of a chunk: [b, h, tiles, queries, keys], the additional keys last."""

    def __init__(self, chunk: Chunk, images: _Images, scale: float) -> None:
        self.q, self.k, self.v = chunk.queries(images.q), chunk.keys(images.k), chunk.keys(images.v)
        self.near = self.k.shape[-2]
        logits, seen = self.q @ self.k.mT * scale, chunk.seen()
        if images.table is not None:
            self.entries = chunk.entries()
            logits = logits + from_table(images.table, self.entries)
        if images.shown is not None:
            seen = seen & chunk.keys(images.shown).mT
        logits = logits.where(seen, -inf)
        if images.extra is not None:
            k, v = (x[:, :, None].expand(-1, -1, logits.shape[2], -1, -1) for x in images.extra)
            logits = torch.cat([logits, self.q @ k.mT * scale], -1)
            self.k, self.v = torch.cat([self.k, k], -2), torch.cat([self.v, v], -2)

        row_max = logits.detach().amax(-1, keepdim=True)
        self.has_keys = row_max != -inf
        weights = (logits - row_max.where(self.has_keys, 0)).exp()
        row_sum = weights.sum(-1, keepdim=True).where(self.has_keys, 1)
        self.weights, self.lse = weights / row_sum, row_max + row_sum.log()


def _tiling(q: Tensor, v: Tensor, *window: PerAxis) -> Tiling:
    return Tiling(windows_of(q.shape[1:-2], *window), q, q.shape[-2], q.shape[-1] + v.shape[-1])


def forward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    extra_k: Tensor | None, extra_v: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: bool, *wrap: PerAxis,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors, scale = (q, k, v, rpb, mask, extra_k, extra_v), scale_of(q, scale)
    tiling = _tiling(q, v, size, stride, dilation, causal, *wrap)
    outs, lses = [], []
    with without_autocast(q):
        for run in tiling.runs:
            images, results = _Images(run, tensors), []
            for chunk in tiling.chunks():
                softmax = _Softmax(chunk, images, scale)
                results.append(((softmax.weights @ softmax.v).to(v.dtype), softmax.lse))
            out, lse = map(tiling.to_grid, zip(*results, strict=True))
            outs.append(out if heads_first else out.movedim(1, -2))
            lses.append(lse.squeeze(-1).movedim(1, -1).to(accumulator_dtype(v)))
    out = join_runs(outs)
    return out.movedim(1, -2).clone() if heads_first else out, join_runs(lses)


def backward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    extra_k: Tensor | None, extra_v: Tensor | None,
    out: Tensor, lse: Tensor, grad: Tensor, grad_lse: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: Sequence[bool], needs_drpb: bool, *wrap: PerAxis,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and v, then of `rpb` and the additional tokens where there are any."""
    tensors, scale = (q, k, v, rpb, mask, extra_k, extra_v), scale_of(q, scale)
    tiling = _tiling(q, v, size, stride, dilation, causal, *wrap)
    like, dtype = batched_like_all((*tensors, grad, grad_lse)), arithmetic(q)
    results = [_new(like, x.shape, h, x.dtype) for x, h in zip((q, k, v), heads_first, strict=True)]
    results += [like.new_empty(x.shape, dtype=x.dtype) for x in (extra_k, extra_v) if x is not None]
    drpb = like.new_zeros(rpb.shape, dtype=dtype) if rpb is not None and needs_drpb else None

    with without_autocast(q):
        for run in tiling.runs:
            images, dq = _Images(run, tensors), []
            grads = (
                images.rows(grad),
                None if grad_lse is None else images.rows(grad_lse[..., None]),
            )
            keys = (images.k, images.v, *(images.extra or ()))
            sums = [like.new_zeros(x.shape, dtype=dtype) for x in keys]
            for chunk in tiling.chunks():
                softmax = _Softmax(chunk, images, scale)
                dq.append(_differentiate(chunk, softmax, scale, *grads, sums, drpb))
            if images.shown is not None:  # even beside a NaN
                sums[:2] = [x.where(images.shown, 0) for x in sums[:2]]
            for result, rows in zip(results, (tiling.to_grid(dq), *sums), strict=True):
                own, heads = result[run], result.shape[-2]
                if heads != q.shape[-2]:
                    rows = torch.unflatten(rows, 1, (heads, q.shape[-2] // heads)).sum(2)
                own.copy_(rows.movedim(1, -2).reshape(own.shape).to(own.dtype))

    of_rpb = [] if rpb is None or drpb is None else [drpb.to(rpb.dtype)]
    return (*results[:3], *of_rpb, *results[3:])


def _differentiate(
    chunk: Chunk, softmax: _Softmax, scale: float, grad: Tensor, grad_lse: Tensor | None,
    sums: Sequence[Tensor], drpb: Tensor | None,
) -> Tensor:  # fmt: skip
    """Returns the chunk's dq. Adds to `drpb`, and to `sums`: dk, dv, and the additional tokens'."""
    weights, near, grad = chunk.without_repeats(softmax.weights), softmax.near, chunk.queries(grad)
    dweights = grad @ softmax.v.mT
    delta = (weights * dweights).sum(-1, keepdim=True)
    if grad_lse is not None:
        delta = delta - chunk.queries(grad_lse).where(softmax.has_keys, 0)
    dlogits = weights * (dweights - delta)

    for i, rows in enumerate((dlogits.mT @ softmax.q * scale, weights.mT @ grad)):
        chunk.add_to_keys(sums[i], rows[..., :near, :])
        if len(sums) > 2:
            sums[2 + i].add_(rows[..., near:, :].sum(2))
    if drpb is not None:
        add_to_table(drpb, softmax.entries, dlogits[..., :near])
    return dlogits @ softmax.k * scale


def empty_results(q: Tensor, v: Tensor, heads_first: bool) -> tuple[Tensor, Tensor]:
    """The output and the lse."""
    out = _new(q, (*q.shape[:-1], v.shape[-1]), heads_first, v.dtype)
    return out, q.new_empty(q.shape[:-1], dtype=accumulator_dtype(v))


def _new(like: Tensor, shape: Sequence[int], heads_first: bool, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_first), dtype=dtype)
