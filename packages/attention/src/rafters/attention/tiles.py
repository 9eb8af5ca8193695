"""How the "torch" backend cuts a grid into tiles of queries, and which keys each one meets.

A tile lies in one dilation group. Its matrices have a row for each of its queries, and a column for
each key of its halo: the box of all keys that they see. Every tile has the same shape, so a chunk
of them is one batched product, whatever their groups. Only one chunk's scores exist at once.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from rafters.attention.window import Window
from rafters.core.integers import ceil_div, clamp
from rafters.core.precision import accumulator_dtype, torch_rounds_float32
from rafters.core.tracing import is_traced

# Scores and gathered channels in a chunk. A CPU wants them in its cache, and a GPU few launches.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**23
_FEWEST_QUERIES, _MOST_QUERIES = 16, 256  # of a tile


class _Axis(NamedTuple):
    window: Window
    side: int
    halo: int
    tiles: int  # tile `j * dilation + r` is the j-th of group r


def _axis(window: Window, rank: int) -> _Axis:
    """A larger tile gathers each key fewer times, and computes more scores that are masked."""
    fewest, most = (round(queries ** (1 / rank)) for queries in (_FEWEST_QUERIES, _MOST_QUERIES))
    side, length = clamp(window.size // 2 + 1, fewest, most), window.group_length()
    if isinstance(length, torch.SymInt):
        # The spare tile keeps their count from 1, for which a tracer would want another graph.
        return _Axis(window, side, _halo(window, side), (window.tiles(side) + 1) * window.dilation)
    length = max(length, 1)  # an empty axis has no tiles, of any shape
    is_one_tile = length <= min(side + window.size, most)  # any tile's halo would be most of it
    side = length if is_one_tile else ceil_div(length, window.tiles(side))
    halo = _halo(window, side) if window.wrap else min(_halo(window, side), length)
    return _Axis(window, side, halo, window.tiles(side) * window.dilation)


def _halo(window: Window, side: int) -> int:
    """The most keys that a tile's queries see."""
    stride = window.stride
    return window.size + (side - 1 + stride - gcd(side, stride)) // stride * stride


class Span:
    """Some tiles along one axis. Its tensors broadcast to [tiles, queries, keys], and hold
    positions in a dilation group. Past the group's end, a tile repeats the last query."""

    def __init__(self, axis: _Axis, tiles: Tensor) -> None:
        self.window, self.halo = axis.window, axis.halo
        tiles, dilation = tiles[:, None, None], self.window.dilation
        self.group = tiles % dilation
        self.last = cast(Tensor, self.window.group_length(self.group)) - 1
        rows = tiles // dilation * axis.side + torch.arange(axis.side, device=tiles.device)[:, None]
        self.query, self.is_repeat = rows.minimum(self.last), rows > self.last
        self.first, self.end = self.window.bounds(self.query, self.group)
        self.key = self.first[:, :1] + torch.arange(self.halo, device=tiles.device)

    def tokens(self, positions: Tensor) -> Tensor:
        if self.window.wrap:
            length = self.last + 1
            positions = positions + length * (positions < 0) - length * (positions >= length)
        return self.group + positions.minimum(self.last) * self.window.dilation


class Chunk:
    """Some tiles. Its matrices are [tiles, queries, keys]."""

    def __init__(self, axes: Sequence[_Axis], tiles: Tensor) -> None:
        places = _unravel(tiles, [axis.tiles for axis in axes])
        self.spans = spans = [Span(axis, own) for axis, own in zip(axes, places, strict=True)]
        grid = [span.window.length for span in spans]
        self._queries = row_major([span.tokens(span.query) for span in spans], grid)[..., 0]
        self._keys = row_major([span.tokens(span.key) for span in spans], grid)[:, 0]

    def queries(self, x: Tensor) -> Tensor:
        """From contiguous [b, h, tokens, d] to [b, h, tiles, queries, d]."""
        return _gather(x, self._queries)

    def keys(self, x: Tensor) -> Tensor:
        """Likewise, to [b, h, tiles, keys, d]."""
        return _gather(x, self._keys)

    def without_repeats(self, rows: Tensor) -> Tensor:
        """Zero in the rows of repeated queries, for a sum over queries."""
        return rows.where(on_all_axes([~span.is_repeat for span in self.spans]), 0)

    def add_to_keys(self, sums: Tensor, rows: Tensor) -> None:
        """The transpose of `keys`, in place."""
        _add_at(sums.flatten(0, 1), self._keys.flatten(), rows.flatten(2, 3).flatten(0, 1))

    def seen(self) -> Tensor:
        """Whether the query sees the key."""
        return on_all_axes([(x.first <= x.key) & (x.key < x.end) for x in self.spans])

    def entries(self) -> Tensor:
        """The pair's index in a head's flattened `rpb`."""
        offsets = [span.key - span.query + span.window.size - 1 for span in self.spans]
        return row_major(offsets, [2 * span.window.size - 1 for span in self.spans])


class Tiling:
    """Splits a call into runs of images, and a run into chunks. A tracer gets one of each, since
    a loop would fix the sizes."""

    def __init__(self, windows: Sequence[Window], x: Tensor, heads: int, channels: int) -> None:
        """`x` has the call's batch and device. `channels` are gathered for each key."""
        self._axes = axes = [_axis(window, len(windows)) for window in windows]
        self._tiles = torch.arange(prod([axis.tiles for axis in axes]), device=x.device)
        self._places = _places(axes, x.device)
        self.runs, self._chunks = [slice(None)], [slice(None)]
        if not is_traced(x):
            queries, keys = prod(axis.side for axis in axes), prod(axis.halo for axis in axes)
            elements = max(heads, 1) * keys * (queries + channels)
            # Images come first, as they share a chunk's masks and indices.
            at_once = (_CPU_ELEMENTS if x.is_cpu else _GPU_ELEMENTS) // elements
            images = max(min(at_once, len(x)), 1)
            self.runs = _slices(max(len(x), 1), images)
            self._chunks = _slices(max(len(self._tiles), 1), max(at_once // images, 1))

    def chunks(self) -> Iterator[Chunk]:
        for own in self._chunks:
            yield Chunk(self._axes, self._tiles[own])

    def to_grid(self, parts: Sequence[Tensor]) -> Tensor:
        """From each chunk's [b, h, tiles, queries, d] to [b, h, *grid, d]."""
        rows = parts[0] if len(parts) == 1 else torch.cat(list(parts), 2)
        return _gather(rows.flatten(2, 3), self._places)


def _places(axes: Sequence[_Axis], device: torch.device) -> Tensor:
    """Of each token of the grid, among the rows of all tiles."""
    places: list[Tensor] = []
    tile_step, row_step = prod([axis.side for axis in axes]), 1
    for axis in axes[::-1]:
        token, dilation = torch.arange(axis.window.length, device=device), axis.window.dilation
        position = token // dilation
        tile = position // axis.side * dilation + token % dilation
        place = tile * tile_step + position % axis.side * row_step
        places.append(place.view(-1, *[1] * len(places)))
        tile_step, row_step = tile_step * axis.tiles, row_step * axis.side
    return sum(places[1:], places[0])


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, count, step)]


def _unravel(index: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    places = []
    for size in sizes[:0:-1]:
        outer = index // size
        places.append(index - outer * size)  # ONNX's exporter has no % by a dynamic size
        index = outer
    return [index, *places[::-1]]


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    """Along the middle one of three axes, the CPU copies whole rows."""
    rows = x.flatten(0, 1).index_select(1, tokens.flatten())
    return rows.view(*x.shape[:2], *tokens.shape, x.shape[-1])


def _add_at(sums: Tensor, index: Tensor, rows: Tensor) -> None:
    """Along axis 1. Each device has one scatter that repeats bit for bit, and they differ."""
    if sums.is_cuda:
        sums.transpose(0, 1).index_put_((index,), rows.transpose(0, 1), accumulate=True)
    else:
        sums.index_add_(1, index, rows)


def from_table(rpb: Tensor, entries: Tensor) -> Tensor:
    """Each head's bias, as [h, *entries.shape]."""
    return rpb.flatten(1).index_select(1, entries.flatten()).view(rpb.shape[0], *entries.shape)


def add_to_table(table: Tensor, entries: Tensor, dlogits: Tensor) -> None:
    """Adds [b, h, *entries.shape] to a contiguous gradient of `rpb`, in place."""
    _add_at(table.flatten(1), entries.flatten(), dlogits.sum(0).flatten(1))


def _joined(matrices: Sequence[Tensor], join: Callable[[Tensor, Tensor, int], Tensor]) -> Tensor:
    """A chunk's matrix, from one for each axis. Its rows and its columns are row-major."""
    joined = matrices[0]
    for axis in range(1, len(matrices)):
        pairs = join(joined[:, :, None, :, None], matrices[axis][:, None, :, None], axis)
        joined = pairs.flatten(3).flatten(1, 2)
    return joined


def on_all_axes(flags: Sequence[Tensor]) -> Tensor:
    return _joined(flags, lambda outer, inner, _: outer & inner)


def row_major(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Flat indices. Each axis' index is first clamped to its size."""
    clamped = [index.clamp(0, size - 1) for index, size in zip(indices, sizes, strict=True)]
    return _joined(clamped, lambda outer, inner, axis: outer * sizes[axis] + inner)


def join_runs(parts: Sequence[Tensor]) -> Tensor:
    """Along the batch, as an operator's result must be: contiguous, and no view."""
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return whole.clone(memory_format=torch.contiguous_format)


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From [b, h, *grid, d] with any strides to contiguous [b, h, tokens, d]."""
    return x.contiguous().to(dtype).flatten(2, -2)


def batched_like_all(tensors: Sequence[Tensor | None]) -> Tensor:
    """Has the first one's shape. Under `vmap`, what is made from it can take values of any."""
    present = [x for x in tensors if x is not None]
    zeros = [x.new_zeros((), dtype=torch.float32) for x in present]
    return torch.stack(zeros)[0].expand(present[0].shape)


def arithmetic(x: Tensor) -> torch.dtype:
    """float32, unless PyTorch has been told to round the operands of its float32 products."""
    if x.dtype == torch.float32 and torch_rounds_float32(x.device.type):
        return torch.float64
    return accumulator_dtype(x)
