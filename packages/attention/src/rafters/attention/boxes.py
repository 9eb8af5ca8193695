"""How the "torch" backend cuts a grid into boxes of queries, and what each box's pairs are.

A box's matrices have a row for each of its queries, and a column for each key that any of them
sees. Only one box's scores exist at once, so memory grows with neither the grid nor the batch.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rafters.attention.window import Window
from rafters.core.integers import clamp
from rafters.core.precision import torch_rounds_float32

_ROWS = 8192  # queries times heads times images in a box: enough to hide Python's cost
_MOST_SLABS = 4096  # heads times images in a box


class Span(NamedTuple):
    """A box along one axis, in positions of a dilation group."""

    window: Window
    group: int
    queries: range

    @property
    def halo(self) -> range:
        return self.window.halo(self.queries, self.group)

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Of the queries, as a column, and of the keys, as a row."""
        query, key = (
            torch.arange(r.start, r.stop, device=device) for r in (self.queries, self.halo)
        )
        return query[:, None], key


Box = Sequence[Span]


def boxes(windows: Sequence[Window], batches: int, heads: int) -> Iterator[tuple[slice, Box]]:
    """Each box, with the images that it covers."""
    if batches * heads == 0:
        return iter(())
    run = clamp(_MOST_SLABS // heads, 1, batches)
    side = round(clamp(_ROWS // (run * heads), 64, 512) ** (1 / len(windows)))
    spans = [
        [
            Span(window, group, range(start, min(start + side, window.group_length(group))))
            for group in range(window.dilation)
            for start in range(0, window.group_length(group), side)
        ]
        for window in windows
    ]
    images = [slice(first, first + run) for first in range(0, batches, run)]
    return itertools.product(images, itertools.product(*spans))


def tokens(box: Box) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where its queries and its keys lie in the grid."""
    return (
        tuple(span.window.tokens(span.queries, span.group) for span in box),
        tuple(span.window.tokens(span.halo, span.group) for span in box),
    )


def on_all_axes(flags: Sequence[Tensor]) -> Tensor:
    """A box's matrix, from one for each axis."""
    joined, *rest = flags
    for flag in rest:
        joined = _as_matrix(joined[:, None, :, None] & flag[:, None])
    return joined


def row_major(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """A box's matrix of flat indices, from one for each axis. Each is clamped to its size."""
    joined = indices[0].new_zeros(1, 1)
    for index, size in zip(indices, sizes, strict=True):
        joined = _as_matrix(joined[:, None, :, None] * size + index.clamp(0, size - 1)[:, None])
    return joined


def _as_matrix(pairs: Tensor) -> Tensor:
    """From [rows on the axes so far, on this one, columns on the axes so far, on this one]."""
    return pairs.flatten(2).flatten(0, 1)


def seen(box: Box, device: torch.device) -> Tensor:
    """Whether the query sees the key."""
    flags = []
    for span in box:
        query, key = span.positions(device)
        first, end = span.window.bounds(query, span.group)
        flags.append((first <= key) & (key < end))
    return on_all_axes(flags)


def entries(box: Box, device: torch.device) -> Tensor:
    """The pair's index in a head's flattened `rpb`."""
    sizes = [span.window.size for span in box]
    pairs = zip((span.positions(device) for span in box), sizes, strict=True)
    indices = [key - query + size - 1 for (query, key), size in pairs]
    return row_major(indices, [2 * size - 1 for size in sizes])


def add_by_entry(table: Tensor, entries: Tensor, dlogits: Tensor) -> Tensor:
    """Each device has one scatter that repeats bit for bit, and it is not the same one."""
    flat, index = table.flatten(1).T, entries.flatten()
    values = dlogits.reshape(flat.shape[1], -1).T
    if table.is_cuda:
        return flat.index_put((index,), values, accumulate=True).T.reshape(table.shape)
    return flat.index_add(0, index, values).T.reshape(table.shape)


def put(whole: Tensor, index: tuple[slice, ...], part: Tensor) -> None:
    whole[index] = part.reshape(whole[index].shape).to(whole.dtype)


def batched_like_all(tensors: Sequence[Tensor | None]) -> Tensor:
    """Has the first one's shape. Under `vmap`, what is made from it can take values of any."""
    present = [x for x in tensors if x is not None]
    zeros = [x.new_zeros((), dtype=torch.float32) for x in present]
    return torch.stack(zeros)[0].expand(present[0].shape)


def arithmetic(x: Tensor) -> torch.dtype:
    """float32, unless PyTorch has been told to round the operands of its float32 products."""
    if x.dtype == torch.float32 and torch_rounds_float32(x.device.type):
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)
