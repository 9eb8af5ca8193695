"""The "torch" backend, which is the definition: dense products, on tiles of queries.

A query's slots list its window row-major from the first key, then the additional keys. A slot is
spare if its key lies after the query on a causal axis. Tensors are heads first.
"""

from collections.abc import Callable, Sequence
from math import inf, prod

import torch
from torch import Tensor

from rafters.attention.tiles import (
    Chunk,
    Tiling,
    add_to_table,
    arithmetic,
    as_rows,
    batched_like_all,
    from_table,
    join_runs,
    on_all_axes,
    row_major,
)
from rafters.attention.unfused.problem import unstrided_windows
from rafters.core.autocast import without_autocast

PerAxis = Sequence[int]


class _Slots:
    """The slots of a chunk's windows, [tiles, queries, slots], as columns of its matrices."""

    def __init__(self, chunk: Chunk) -> None:
        spans, self._chunk = chunk.spans, chunk
        keys = [x.first + torch.arange(x.window.size, device=x.first.device) for x in spans]
        columns = [key - span.key[..., :1] for key, span in zip(keys, spans, strict=True)]
        self.columns = row_major(columns, [span.halo for span in spans])
        self.used = on_all_axes([key < span.end for key, span in zip(keys, spans, strict=True)])

    def entries(self) -> Tensor:
        """Each one's index in a head's flattened `rpb`."""
        return self._chunk.entries().gather(-1, self.columns)


def _matrix(chunk: Chunk, attn: Tensor) -> Tensor:
    """From each query's slots to [b, h, tiles, queries, keys], with zero for the unseen keys."""
    spans, rows = chunk.spans, chunk.queries(attn)
    slots = row_major([x.key - x.first for x in spans], [x.window.size for x in spans])
    return rows.gather(-1, slots.expand(*rows.shape[:2], -1, -1, -1)).where(chunk.seen(), 0)


def _tiling(keys: Tensor, window: Sequence[PerAxis]) -> Tiling:
    windows = unstrided_windows(keys.shape[2:-1], *window)  # type: ignore[arg-type]
    return Tiling(windows, keys, keys.shape[1], keys.shape[-1])


def _rows_of(run: slice, like: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: as_rows(x[run], arithmetic(like))


def scores_shape(key: Tensor, extra: Tensor | None, size: PerAxis) -> tuple[int, ...]:
    return (*key.shape[:-1], prod(size) + (0 if extra is None else extra.shape[2]))


def qk(q: Tensor, k: Tensor, rpb: Tensor | None, extra: Tensor | None, *window: PerAxis) -> Tensor:
    return _scores(q, k, rpb, extra, window, -inf)


def av(attn: Tensor, v: Tensor, extra: Tensor | None, *window: PerAxis) -> Tensor:
    tiling, near, outs = _tiling(v, window), prod(window[0]), []
    with without_autocast(v):
        for run in tiling.runs:
            rows = _rows_of(run, v)
            weights, values = rows(attn), rows(v)
            sums = tiling.to_grid([_matrix(c, weights) @ c.keys(values) for c in tiling.chunks()])
            if extra is not None:
                sums = sums + (weights[..., near:] @ rows(extra)).view(sums.shape)
            outs.append(sums.to(v.dtype))
    return join_runs(outs)


def qk_backward(
    q: Tensor, k: Tensor, rpb: Tensor | None, extra: Tensor | None, grad: Tensor,
    size: PerAxis, dilation: PerAxis, causal: PerAxis, needs_drpb: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The gradients of q and k, then of the additional keys and of `rpb` where there are any."""
    window = (size, dilation, causal)
    results = (av(grad, k, extra, *window), *_spread(grad, q, k, extra, window))
    if rpb is None or not needs_drpb:
        return results
    tiling = _tiling(k, window)
    table = batched_like_all((grad,)).new_zeros(rpb.shape, dtype=arithmetic(k))
    for run in tiling.runs:
        dlogits = _rows_of(run, k)(grad[..., : prod(size)])
        for chunk in tiling.chunks():
            slots, rows = _Slots(chunk), chunk.without_repeats(chunk.queries(dlogits))
            add_to_table(table, slots.entries(), rows.where(slots.used, 0))
    return (*results, table.to(rpb.dtype))


def av_backward(
    attn: Tensor, v: Tensor, extra: Tensor | None, grad: Tensor, *window: PerAxis
) -> tuple[Tensor, ...]:
    """The gradients of attn and v, then of the additional values if there are any."""
    return (_scores(grad, v, None, extra, window, 0.0), *_spread(attn, grad, v, extra, window))


def _scores(
    x: Tensor, keys: Tensor, rpb: Tensor | None, extra: Tensor | None,
    window: Sequence[PerAxis], spare: float,
) -> Tensor:  # fmt: skip
    """For each slot, the product of its query's row of `x` and its key."""
    tiling, outs = _tiling(keys, window), []
    with without_autocast(keys):
        for run in tiling.runs:
            rows, parts = _rows_of(run, keys), []
            q, k = rows(x), rows(keys)
            for chunk in tiling.chunks():
                slots, products = _Slots(chunk), chunk.queries(q) @ chunk.keys(k).mT
                near = products.gather(-1, slots.columns.expand(*q.shape[:2], -1, -1, -1))
                if rpb is not None:
                    near = near + from_table(rpb.to(q.dtype), slots.entries())
                parts.append(near.where(slots.used, spare))
            scores = tiling.to_grid(parts)
            if extra is not None:
                far = (q @ rows(extra).mT).view(*scores.shape[:-1], extra.shape[2])
                scores = torch.cat([scores, far], -1)
            outs.append(scores.to(keys.dtype))
    return join_runs(outs)


def _spread(
    attn: Tensor, x: Tensor, keys: Tensor, extra: Tensor | None, window: Sequence[PerAxis]
) -> list[Tensor]:
    """For each key, and each additional one, the weighted sum of its queries' rows of `x`."""
    tiling, like = _tiling(keys, window), batched_like_all((x, attn))
    results = [like.new_empty(t.shape, dtype=keys.dtype) for t in (keys, extra) if t is not None]
    with without_autocast(keys):
        for run in tiling.runs:
            weights, rows = map(_rows_of(run, keys), (attn, x))
            sums = like.new_zeros(rows.shape, dtype=rows.dtype)
            for chunk in tiling.chunks():
                matrix = chunk.without_repeats(_matrix(chunk, weights))
                chunk.add_to_keys(sums, matrix.mT @ chunk.queries(rows))
            results[0][run] = sums.view(keys[run].shape).to(keys.dtype)
            if extra is not None:
                results[1][run] = (weights[..., prod(window[0]) :].mT @ rows).to(keys.dtype)
    return results
