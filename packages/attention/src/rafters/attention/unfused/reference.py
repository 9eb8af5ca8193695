"""The "torch" backend, which is the definition: dense products, a box of queries at a time.

A query's slots list its window row-major from the first key, then the additional keys. A slot is
spare if its key lies after the query on a causal axis. Tensors are heads first.
"""

from collections.abc import Iterator, Sequence
from math import inf, prod

import torch
from torch import Tensor

from rafters.attention import boxes
from rafters.attention.boxes import add_by_entry, arithmetic, batched_like_all, put
from rafters.attention.unfused.problem import unstrided_windows
from rafters.core.autocast import without_autocast

PerAxis = Sequence[int]


class _Box:
    """Moves values between some queries' slots and a matrix of those queries by their keys."""

    def __init__(self, images: slice, spans: boxes.Box, keys: Tensor, extra: Tensor | None) -> None:
        self._spans, self._device, self._dtype = spans, keys.device, arithmetic(keys)
        self.queries, self.keys = ((images, slice(None), *own) for own in boxes.tokens(spans))
        self.images = images
        self.k = keys[self.keys].flatten(2, -2).to(self._dtype)
        self.near = self.k.shape[2]
        if extra is not None:
            self.k = torch.cat([self.k, extra[images].to(self._dtype)], 2)

        slots, columns, used = [], [], []
        for span in spans:
            query, key = span.positions(self._device)
            first, end = span.window.bounds(query, span.group)
            listed = first + torch.arange(span.window.size, device=self._device)
            slots.append(key - first)
            columns.append(listed - span.halo.start)
            used.append(listed < end)
        self._slots = boxes.row_major(slots, [span.window.size for span in spans])
        self._columns = boxes.row_major(columns, [len(span.halo) for span in spans])
        self.used = boxes.on_all_axes(used)
        self.window = self.used.shape[1]

    def rows(self, x: Tensor) -> Tensor:
        return x[self.queries].flatten(2, -2).to(self._dtype)

    def entries(self) -> Tensor:
        """Of each slot of the window, in a head's flattened `rpb`."""
        return boxes.entries(self._spans, self._device).gather(1, self._columns)

    def scores(self, x: Tensor, spare: float, rpb: Tensor | None = None) -> Tensor:
        """For each slot, the product of its query's row of `x` and its key."""
        products = self.rows(x) @ self.k.mT
        near = products.gather(-1, self._columns.expand(*products.shape[:2], -1, -1))
        if rpb is not None:
            near = near + rpb.flatten(1).to(self._dtype)[:, self.entries()]
        return torch.cat([near.where(self.used, spare), products[..., self.near :]], -1)

    def matrix(self, attn: Tensor) -> Tensor:
        """Zero where the query does not see the key."""
        rows = self.rows(attn)
        near = rows.gather(-1, self._slots.expand(*rows.shape[:2], -1, -1))
        near = near.where(boxes.seen(self._spans, self._device), 0)
        return torch.cat([near, rows[..., self.window :]], -1)


def _boxes(keys: Tensor, extra: Tensor | None, window: Sequence[PerAxis]) -> Iterator[_Box]:
    batches, heads, *grid, _ = keys.shape
    for images, spans in boxes.boxes(unstrided_windows(grid, *window), batches, heads):  # type: ignore[arg-type]
        yield _Box(images, spans, keys, extra)


def scores_shape(key: Tensor, extra: Tensor | None, size: PerAxis) -> tuple[int, ...]:
    return (*key.shape[:-1], prod(size) + (0 if extra is None else extra.shape[2]))


def qk(q: Tensor, k: Tensor, rpb: Tensor | None, extra: Tensor | None, *window: PerAxis) -> Tensor:
    return _scores(q, k, rpb, extra, window, -inf)


def av(attn: Tensor, v: Tensor, extra: Tensor | None, *window: PerAxis) -> Tensor:
    out = batched_like_all((v, attn, extra)).new_empty(v.shape, dtype=v.dtype)
    with without_autocast(v):
        for box in _boxes(v, extra, window):
            put(out, box.queries, box.matrix(attn) @ box.k)
    return out


def qk_backward(
    q: Tensor, k: Tensor, rpb: Tensor | None, extra: Tensor | None, grad: Tensor,
    size: PerAxis, dilation: PerAxis, causal: PerAxis, needs_drpb: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q and k, then of the additional keys and of `rpb` where there are any."""
    window = (size, dilation, causal)
    results = (av(grad, k, extra, *window), *_spread(grad, q, k, extra, window))
    if rpb is None or not needs_drpb:
        return results
    table = batched_like_all((grad,)).new_zeros(rpb.shape, dtype=arithmetic(k))
    for box in _boxes(k, None, window):
        sums = box.rows(grad)[..., : box.window].sum(0).where(box.used, 0)
        table = add_by_entry(table, box.entries(), sums)
    return (*results, table.to(rpb.dtype).contiguous())


def av_backward(
    attn: Tensor, v: Tensor, extra: Tensor | None, grad: Tensor, *window: PerAxis
) -> tuple[Tensor, ...]:
    """The gradients of attn and v, then of the additional values if there are any."""
    return (_scores(grad, v, None, extra, window, 0.0), *_spread(attn, grad, v, extra, window))


def _scores(
    x: Tensor, keys: Tensor, rpb: Tensor | None, extra: Tensor | None,
    window: Sequence[PerAxis], spare: float,
) -> Tensor:  # fmt: skip
    shape = scores_shape(keys, extra, window[0])
    out = batched_like_all((x, keys, rpb, extra)).new_empty(shape, dtype=keys.dtype)
    with without_autocast(keys):
        for box in _boxes(keys, extra, window):
            put(out, box.queries, box.scores(x, spare, rpb))
    return out


def _spread(
    attn: Tensor, x: Tensor, keys: Tensor, extra: Tensor | None, window: Sequence[PerAxis]
) -> list[Tensor]:
    """For each key, and each additional one, the weighted sum of its queries' rows of `x`."""
    like, dtype = batched_like_all((x, attn)), arithmetic(keys)
    sums = [like.new_zeros(own.shape, dtype=dtype) for own in (keys, extra) if own is not None]
    with without_autocast(keys):
        for box in _boxes(keys, extra, window):
            part, acc = box.matrix(attn).mT @ box.rows(x), sums[0][box.keys]
            acc += part[:, :, : box.near].reshape(acc.shape)
            if extra is not None:
                sums[1][box.images].add_(part[:, :, box.near :])
    return [acc.to(keys.dtype).contiguous() for acc in sums]
