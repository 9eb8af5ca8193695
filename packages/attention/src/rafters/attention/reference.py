"""The "torch" backend, which is the definition: dense attention, a box of queries at a time.

Only one box's scores exist at once, and the backward forms them again, so memory does not grow
with the grid. In the einsums, b is the image, g the key head, r the query head within it, i the
query, j the key and d the channel.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, einsum

from rafters.attention.problem import dense_strides, scale_of, windows_of
from rafters.attention.window import Window
from rafters.core.autocast import without_autocast
from rafters.core.integers import clamp
from rafters.core.precision import torch_rounds_float32

_ROWS = 8192  # queries times heads times images in a box: enough to hide Python's cost
PerAxis = Sequence[int]


class _Span(NamedTuple):
    """A box along one axis, in positions of a dilation group."""

    window: Window
    group: int
    queries: range


class _Box:
    """Some queries, all keys that they see, and the attention weights between them."""

    def __init__(self, spans: Sequence[_Span], tensors: Sequence[Any], scale: float) -> None:
        q, k, v, rpb, mask, more_k, more_v = tensors
        self._key_heads, self._dtype = k.shape[-2], _arithmetic(q)
        self.queries = (slice(None), *(w.tokens(own, group) for w, group, own in spans))
        self.keys = (slice(None), *(w.tokens(w.halo(own, group), group) for w, group, own in spans))
        self.q = self.rows(q)
        self.k, self.v = (x[self.keys].flatten(1, -3).to(self._dtype) for x in (k, v))

        seen, self.near = _seen(spans, q.device), self.k.shape[1]
        if mask is not None:
            shown = mask[self.keys].flatten(1)
            seen = seen & shown[:, None, None, None]
            self.k, self.v = (x.where(shown[..., None, None], 0) for x in (self.k, self.v))
        logits = einsum("bigrd,bjgd->bgrij", self.q, self.k) * scale
        if rpb is not None:
            self.entries = _entries(spans, q.device)
            table = rpb.flatten(1).unflatten(0, (self._key_heads, -1)).to(self._dtype)
            logits = logits + table[..., self.entries]
        logits = logits.where(seen, -inf)
        if more_k is not None:
            more_k, more_v = more_k.to(self._dtype), more_v.to(self._dtype)
            logits = torch.cat([logits, einsum("bigrd,bjgd->bgrij", self.q, more_k) * scale], -1)
            self.k, self.v = torch.cat([self.k, more_k], 1), torch.cat([self.v, more_v], 1)

        top = logits.detach().amax(-1, keepdim=True)
        self.has_keys = top != -inf
        weights = (logits - top.where(self.has_keys, 0)).exp()
        total = weights.sum(-1, keepdim=True).where(self.has_keys, 1)
        self.weights, self.lse = weights / total, top + total.log()

    def rows(self, x: Tensor) -> Tensor:
        """Its queries' part of `[B, *grid, H, D]`, as b, i, g, r, d."""
        flat = x[self.queries].flatten(1, -3).to(self._dtype)
        return torch.unflatten(flat, 2, (self._key_heads, -1))


def _positions(span: _Span, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys, shaped to broadcast to the argument of `_as_matrix`."""
    own, halo = span.queries, span.window.halo(span.queries, span.group)
    query, key = (torch.arange(r.start, r.stop, device=device) for r in (own, halo))
    return query[:, None, None], key


def _seen(spans: Sequence[_Span], device: torch.device) -> Tensor:
    """For each query and key of a box, whether one sees the other."""
    seen = torch.ones(1, 1, dtype=torch.bool, device=device)
    for span in spans:
        query, key = _positions(span, device)
        first, end = span.window.bounds(query, span.group)
        seen = _as_matrix(seen[:, None, :, None] & ((first <= key) & (key < end)))
    return seen


def _entries(spans: Sequence[_Span], device: torch.device) -> Tensor:
    """For each query and key of a box, their index in a head's flattened `rpb`."""
    entries = torch.zeros(1, 1, dtype=torch.int64, device=device)
    for span in spans:
        (query, key), size = _positions(span, device), span.window.size
        entry = (key - query + size - 1).clamp(0, 2 * size - 2)
        entries = _as_matrix(entries[:, None, :, None] * (2 * size - 1) + entry)
    return entries


def _as_matrix(pairs: Tensor) -> Tensor:
    """From [queries on the axes so far, on this one, keys on the axes so far, on this one]."""
    return pairs.flatten(2).flatten(0, 1)


def _boxes(tensors: Sequence[Any], options: Sequence[PerAxis], scale: float) -> Iterator[_Box]:
    batches, *grid, heads, _ = tensors[0].shape
    if tensors[0].numel() == 0:
        return
    side = round(clamp(_ROWS // (batches * heads), 64, 512) ** (1 / len(grid)))
    spans = [
        [
            _Span(window, group, range(start, min(start + side, window.group_length(group))))
            for group in range(window.dilation)
            for start in range(0, window.group_length(group), side)
        ]
        for window in windows_of(grid, *options)
    ]
    for box in itertools.product(*spans):
        yield _Box(box, tensors, scale)


def forward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    more_k: Tensor | None, more_v: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors, scale = (q, k, v, rpb, mask, more_k, more_v), scale_of(q, scale)
    out, lse = empty_results(_batched_like_all(tensors), v, heads_first)
    with without_autocast(q):
        for box in _boxes(tensors, (size, stride, dilation, causal), scale):
            _put(out, box.queries, einsum("bgrij,bjgd->bigrd", box.weights, box.v))
            _put(lse, box.queries, box.lse.movedim(3, 1))
    return out, lse


def backward(
    q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None, mask: Tensor | None,
    more_k: Tensor | None, more_v: Tensor | None,
    out: Tensor, lse: Tensor, grad: Tensor, grad_lse: Tensor | None,
    size: PerAxis, stride: PerAxis, dilation: PerAxis, causal: PerAxis,
    scale: float | None, heads_first: Sequence[bool], needs_drpb: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q, k and v, then of `rpb` and the additional tokens where there are any."""
    tensors, scale = (q, k, v, rpb, mask, more_k, more_v), scale_of(q, scale)
    like, dtype = _batched_like_all((*tensors, grad, grad_lse)), _arithmetic(q)
    dq, dk, dv = (
        _new(like, x.shape, first, kind).zero_()
        for x, first, kind in zip((q, k, v), heads_first, (q.dtype, dtype, dtype), strict=True)
    )
    shared = [x for x in (rpb if needs_drpb else None, more_k, more_v) if x is not None]
    sums = [like.new_zeros(x.shape, dtype=dtype) for x in shared]

    with without_autocast(q):
        for box in _boxes(tensors, (size, stride, dilation, causal), scale):
            near, grads = box.near, box.rows(grad)
            dweights = einsum("bigrd,bjgd->bgrij", grads, box.v)
            delta = (box.weights * dweights).sum(-1, keepdim=True)
            if grad_lse is not None:
                delta = delta - box.rows(grad_lse[..., None]).movedim(1, 3).where(box.has_keys, 0)
            dlogits = box.weights * (dweights - delta)

            _put(dq, box.queries, einsum("bgrij,bjgd->bigrd", dlogits, box.k) * scale)
            dkeys = einsum("bgrij,bigrd->bjgd", dlogits, box.q) * scale
            dvalues = einsum("bgrij,bigrd->bjgd", box.weights, grads)
            for total, part in ((dk[box.keys], dkeys), (dv[box.keys], dvalues)):
                total += part[:, :near].reshape(total.shape)
            if needs_drpb:
                sums[0] = _add_by_entry(sums[0], box.entries, dlogits[..., :near].sum(0))
            if more_k is not None:
                sums[-2:] = sums[-2] + dkeys[:, near:], sums[-1] + dvalues[:, near:]

    if mask is not None:  # even beside a NaN
        for total in (dk, dv):
            total.masked_fill_(~mask[..., None, None], 0)
    rest = [total.to(x.dtype).contiguous() for total, x in zip(sums, shared, strict=True)]
    return (dq, dk.to(k.dtype), dv.to(v.dtype), *rest)


def empty_results(q: Tensor, v: Tensor, heads_first: bool) -> tuple[Tensor, Tensor]:
    """The output and the lse."""
    out = _new(q, (*q.shape[:-1], v.shape[-1]), heads_first, v.dtype)
    return out, q.new_empty(q.shape[:-1], dtype=torch.promote_types(v.dtype, torch.float32))


def _new(like: Tensor, shape: Sequence[int], heads_first: bool, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, heads_first), dtype=dtype)


def _put(whole: Tensor, index: tuple[slice, ...], part: Tensor) -> None:
    whole[index] = part.reshape(whole[index].shape).to(whole.dtype)


def _add_by_entry(table: Tensor, entries: Tensor, dlogits: Tensor) -> Tensor:
    """Each device has one scatter that repeats bit for bit, and it is not the same one."""
    flat, index, values = table.flatten(1).T, entries.flatten(), dlogits.flatten(0, 1).flatten(1).T
    if table.is_cuda:
        return flat.index_put((index,), values, accumulate=True).T.reshape(table.shape)
    return flat.index_add(0, index, values).T.reshape(table.shape)


def _batched_like_all(tensors: Sequence[Tensor | None]) -> Tensor:
    """Has the first one's shape. Under `vmap`, what is made from it can take values of any."""
    present = [x for x in tensors if x is not None]
    zeros = [x.new_zeros((), dtype=torch.float32) for x in present]
    return torch.stack(zeros)[0].expand(present[0].shape)


def _arithmetic(q: Tensor) -> torch.dtype:
    """float32, unless PyTorch has been told to round the operands of its float32 products."""
    if q.dtype == torch.float32 and torch_rounds_float32(q.device.type):
        return torch.float64
    return torch.promote_types(q.dtype, torch.float32)
