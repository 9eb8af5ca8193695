"""The "torch" backend, which is the definition: dense attention, a box of queries at a time.

The backward forms each box's scores again. In the einsums, b is the image, g the key head, r the
query head within it, i the query, j the key and d the channel.
"""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor, einsum

from rafters.attention import boxes
from rafters.attention.boxes import add_by_entry, arithmetic, batched_like_all, put
from rafters.attention.problem import dense_strides, scale_of, windows_of
from rafters.core.autocast import without_autocast

PerAxis = Sequence[int]


class _Box:
    """Some queries, all keys that they see, and the attention weights between them."""

    def __init__(
        self, images: slice, spans: boxes.Box, tensors: Sequence[Any], scale: float
    ) -> None:
        q, k, v, rpb, mask, extra_k, extra_v = tensors
        self._key_heads, self._dtype = k.shape[-2], arithmetic(q)
        self.queries, self.keys = ((images, *own) for own in boxes.tokens(spans))
        self.images = images
        self.q = self.rows(q)
        self.k, self.v = (x[self.keys].flatten(1, -3).to(self._dtype) for x in (k, v))

        seen, self.near = boxes.seen(spans, q.device), self.k.shape[1]
        if mask is not None:
            shown = mask[self.keys].flatten(1)
            seen = seen & shown[:, None, None, None]
            self.k, self.v = (x.where(shown[..., None, None], 0) for x in (self.k, self.v))
        logits = einsum("bigrd,bjgd->bgrij", self.q, self.k) * scale
        if rpb is not None:
            self.entries = boxes.entries(spans, q.device)
            table = rpb.flatten(1).unflatten(0, (self._key_heads, -1)).to(self._dtype)
            logits = logits + table[..., self.entries]
        logits = logits.where(seen, -inf)
        if extra_k is not None:
            extra_k, extra_v = extra_k[images].to(self._dtype), extra_v[images].to(self._dtype)
            logits = torch.cat([logits, einsum("bigrd,bjgd->bgrij", self.q, extra_k) * scale], -1)
            self.k, self.v = torch.cat([self.k, extra_k], 1), torch.cat([self.v, extra_v], 1)

        row_max = logits.detach().amax(-1, keepdim=True)
        self.has_keys = row_max != -inf
        weights = (logits - row_max.where(self.has_keys, 0)).exp()
        row_sum = weights.sum(-1, keepdim=True).where(self.has_keys, 1)
        self.weights, self.lse = weights / row_sum, row_max + row_sum.log()

    def rows(self, x: Tensor) -> Tensor:
        """Its queries' part of `[B, *grid, H, D]`, as b, i, g, r, d."""
        flat = x[self.queries].flatten(1, -3).to(self._dtype)
        return torch.unflatten(flat, 2, (self._key_heads, -1))


def _boxes(tensors: Sequence[Any], options: Sequence[PerAxis], scale: float) -> Iterator[_Box]:
    batches, *grid, heads, _ = tensors[0].shape
    for images, spans in boxes.boxes(windows_of(grid, *options), batches, heads):
        yield _Box(images, spans, tensors, scale)


def forward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    extra_k: Tensor | None, extra_v: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors, scale = (q, k, v, rpb, mask, extra_k, extra_v), scale_of(q, scale)
    out, lse = empty_results(batched_like_all(tensors), v, heads_first)
    with without_autocast(q):
        for box in _boxes(tensors, (size, stride, dilation, causal), scale):
            put(out, box.queries, einsum("bgrij,bjgd->bigrd", box.weights, box.v))
            put(lse, box.queries, box.lse.movedim(3, 1))
    return out, lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    extra_k: Tensor | None, extra_v: Tensor | None,
    out: Tensor, lse: Tensor, grad: Tensor, grad_lse: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: Sequence[bool], needs_drpb: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and v, then of `rpb` and the additional tokens where there are any."""
    tensors, scale = (q, k, v, rpb, mask, extra_k, extra_v), scale_of(q, scale)
    like, dtype = batched_like_all((*tensors, grad, grad_lse)), arithmetic(q)
    dq, dk, dv = (
        _new(like, x.shape, first, kind).zero_()
        for x, first, kind in zip((q, k, v), heads_first, (q.dtype, dtype, dtype), strict=True)
    )
    summed = [x for x in (rpb if needs_drpb else None, extra_k, extra_v) if x is not None]
    sums = [like.new_zeros(x.shape, dtype=dtype) for x in summed]

    with without_autocast(q):
        for box in _boxes(tensors, (size, stride, dilation, causal), scale):
            near, grads = box.near, box.rows(grad)
            dweights = einsum("bigrd,bjgd->bgrij", grads, box.v)
            delta = (box.weights * dweights).sum(-1, keepdim=True)
            if grad_lse is not None:
                delta = delta - box.rows(grad_lse[..., None]).movedim(1, 3).where(box.has_keys, 0)
            dlogits = box.weights * (dweights - delta)

            put(dq, box.queries, einsum("bgrij,bjgd->bigrd", dlogits, box.k) * scale)
            dkeys = einsum("bgrij,bigrd->bjgd", dlogits, box.q) * scale
            dvalues = einsum("bgrij,bigrd->bjgd", box.weights, grads)
            for acc, part in ((dk[box.keys], dkeys), (dv[box.keys], dvalues)):
                acc += part[:, :near].reshape(acc.shape)
            if needs_drpb:
                sums[0] = add_by_entry(sums[0], box.entries, dlogits[..., :near].sum(0))
            if extra_k is not None:
                for acc, part in zip(sums[-2:], (dkeys, dvalues), strict=True):
                    acc[box.images].add_(part[:, near:])

    if mask is not None:  # even beside a NaN
        for acc in (dk, dv):
            acc.masked_fill_(~mask[..., None, None], 0)
    rest = [acc.to(x.dtype).contiguous() for acc, x in zip(sums, summed, strict=True)]
    return (dq, dk.to(k.dtype), dv.to(v.dtype), *rest)


def empty_results(q: Tensor, v: Tensor, heads_first: bool) -> tuple[Tensor, Tensor]:
    """The output and the lse."""
    out = _new(q, (*q.shape[:-1], v.shape[-1]), heads_first, v.dtype)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(v.dtype, torch.float32))


def _new(like: Tensor, shape: Sequence[int], heads_first: bool, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_first), dtype=dtype)
