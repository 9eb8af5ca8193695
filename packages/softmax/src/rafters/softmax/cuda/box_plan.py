"""Cuts a softmax into boxes, and shares them among blocks. All of this runs on plain integers."""

from math import gcd, prod
from types import SimpleNamespace
from typing import NamedTuple

from rafters.core.device import WARP, Gpu
from rafters.core.integers import ceil_div, round_up
from rafters.softmax.cuda.box_layout import Dims, Layout, layout_of
from rafters.softmax.cuda.launch import merge_bytes

_THREADS = {4: 256, 2: 512, 1: 1024}  # by the blocks on an SM
_MAX_ELEMENTS = 2**17  # of a box. Only broadcast inputs get that far.
_SECTOR_BYTES = 32
_LINE_WORDS = 16  # partials in a cache line, which should have one writer


class Shape(NamedTuple):
    width: int
    sizes: tuple[int, ...]  # of the batch axes: two or more
    strides: tuple[Dims, ...]  # of the inputs, then the output
    itemsize: int
    output_itemsize: int


class Tile(NamedTuple):
    sides: tuple[int, int]  # along the first two batch axes
    per_sm: int  # blocks
    clustered: bool = False  # if a cluster is enough for a row

    @property
    def rows(self) -> int:
        return prod(self.sides)

    @property
    def threads(self) -> int:
        return _THREADS[self.per_sm]


class Mapping(NamedTuple):
    side: int
    parts: int


class BoxPlan(NamedTuple):
    """box.cuh describes most of these."""

    sides: tuple[int, int]
    threads: int
    counts: tuple[int, ...]
    groups: int
    at_once: int
    splits: int
    boxes: int
    chunk: int
    clustered: bool
    merged_rows: int
    layouts: tuple[Layout, ...]
    reducing: Mapping
    writing: Mapping
    aligns: bool


def _part(size: int, wanted: int) -> int:
    """Cuts an axis into equal parts of about `wanted`."""
    if 2 * size <= 3 * wanted:
        return size
    part = ceil_div(size, ceil_div(size, wanted))
    return round_up(part, 8) if part > 16 else part


def _sides(shape: Shape, side: int, most: int) -> tuple[int, int]:
    """Such that each tensor's runs have about `side` elements, with `most` rows at most."""
    (n0, n1, *_), a, b = shape.sizes, 1, 1
    for column, first, second in shape.strides:
        if first == 1 != column:
            a = _part(n0, side)
            b = max(b, _part(n1, ceil_div(side, a))) if a == n0 == second else b
        elif second == 1 != column:
            b = _part(n1, side)
    b = b if _has_runs(shape) else 1
    return (a, b) if a * b <= most else _sides(shape, side * 3 // 4, most)


def _has_runs(shape: Shape) -> bool:
    return all(min(x) <= 1 for x in shape.strides)


def _layouts(shape: Shape, columns: int, sides: tuple[int, int]) -> tuple[Layout, ...]:
    extents, inputs = (columns, *sides), shape.strides[:-1]
    return tuple([layout_of(x, extents, shape.itemsize, _across(shape, x)) for x in inputs])


def _across(shape: Shape, strides: Dims) -> int | None:
    """The dimension along which lanes that write neighbours step through an input; None if they
    read neighbours too."""
    column = shape.strides[-1][0]
    if column != 1 and strides[1] != 1:
        return 1
    return 0 if column < WARP and strides[0] != column else None


def _fitting(shape: Shape, gpu: Gpu, tile: Tile) -> int:
    """The most columns that a block's shared memory holds. Its bytes are nearly linear in them."""
    room = gpu.shared_bytes_for(tile.per_sm) - merge_bytes(tile.rows, tile.threads)
    columns = min(shape.width, _MAX_ELEMENTS // tile.rows)
    while (needed := sum([x.shared_bytes for x in _layouts(shape, columns, tile.sides)])) > room:
        columns = columns * room // needed
    return columns // 16 * 16 if 16 < columns < shape.width else columns


def choose_tile(shape: Shape, gpu: Gpu, tuned: SimpleNamespace) -> Tile:
    """Small blocks overlap each other's phases, but have more partials to exchange."""
    side, rows = tuned.box_side_bytes // shape.itemsize, prod(shape.sizes)
    row_bytes = shape.width * shape.itemsize * (len(shape.strides) - 1)
    waves = row_bytes * rows / (gpu.sm_count * gpu.shared_bytes_for(1))

    def splits(sides: tuple[int, int], per_sm: int) -> int:
        """An estimate, with an eighth for padding."""
        return ceil_div(9 * row_bytes * prod(sides), 8 * gpu.shared_bytes_for(per_sm))

    sides, narrow = (_sides(shape, n, _THREADS[4]) for n in (side, side // 2))
    for per_sm in (4, 2):
        if splits(sides, per_sm) == 1:
            return _grown(shape, gpu, Tile(sides, per_sm, clustered=True))
    if (stride := shape.strides[-1][0]) > side and stride * shape.output_itemsize % _SECTOR_BYTES:
        # Each run of the output begins and ends with part of a sector.
        sides = narrow = _sides(shape, 3 * side, _THREADS[4])
    if not tuned.box_cooperative_waves[0] < waves < tuned.box_cooperative_waves[1]:
        if splits(sides, 4) <= gpu.largest_cluster:
            return Tile(sides, 4, clustered=True)
        if splits(narrow, 2) <= gpu.largest_cluster // 2:
            return Tile(narrow, 2, clustered=True)
    if rows <= 5 * side or 2 * splits(sides, 1) > gpu.sm_count:
        sides = _sides(shape, 4 * side, _THREADS[2])
    if splits(sides, 4) * prod(sides) <= tuned.box_small_block_words and prod(sides) <= _THREADS[4]:
        return Tile(sides, 4)
    return Tile(sides, 1 if waves < tuned.box_one_block_waves else 2)


def _grown(shape: Shape, gpu: Gpu, tile: Tile) -> Tile:
    """With more rows, while whole ones fit and every SM gets its blocks."""
    (n0, n1, *_), most = shape.sizes, prod(shape.sizes) // (tile.per_sm * gpu.sm_count)
    while 2 * tile.rows <= min(most, tile.threads):
        a, b = tile.sides
        sides = (
            (_part(n0, 2 * a), b) if a < n0 else (a, _part(n1, 2 * b) if _has_runs(shape) else b)
        )
        larger = tile._replace(sides=sides)
        if (
            not tile.rows < larger.rows <= tile.threads
            or _fitting(shape, gpu, larger) < shape.width
        ):
            break
        tile = larger
    return tile


def _writing(shape: Shape, tile: Tile, chunk: int) -> tuple[Mapping, bool]:
    """Also whether the threads of a row, or of interleaved rows, shift to a sector's boundary."""
    stride = shape.strides[-1][0]
    side, sector = 1 if stride == 1 else tile.sides[0], _SECTOR_BYTES // shape.output_itemsize
    # A row costs each of its threads a few dozen instructions.
    parts = max(tile.threads // tile.rows, ceil_div(WARP if chunk > 256 else WARP // 2, side))
    unit = sector // gcd(sector, side)
    if side != stride or side * unit > tile.threads:
        return Mapping(side, parts), False
    parts = min(round_up(parts, unit), tile.threads // side // unit * unit)
    return Mapping(side, parts), shape.width * side % sector > 0 and chunk >= 12 * parts


def plan_of(shape: Shape, gpu: Gpu, tuned: SimpleNamespace) -> BoxPlan:
    tile, width = choose_tile(shape, gpu, tuned), shape.width
    slots, most = gpu.sm_count * tile.per_sm, _fitting(shape, gpu, tile)
    counts = tuple(map(ceil_div, shape.sizes, tile.sides))
    at_once = groups = prod(counts) * prod(shape.sizes[2:])
    splits = min(ceil_div(width, most), slots)
    # More blocks than it takes share a row, if they would idle otherwise.
    worthwhile = max(splits, width * tile.rows // (16 * tile.threads))
    if clustered := tile.clustered and splits <= gpu.largest_cluster:
        splits = max(splits, min(gpu.largest_cluster, slots // groups, worthwhile))
    elif splits > 1:
        # Rows that are read twice in any case go together, which saves waits for other blocks.
        rereads = width > slots * most
        together = min(tuned.box_reread_groups, slots) if rereads else slots // splits
        at_once = ceil_div(groups, ceil_div(groups, together))
        splits = min(slots // at_once, worthwhile)
    boxes = ceil_div(width, splits * most)
    chunk = min(round_up(ceil_div(width, splits * boxes), 16), most)
    splits = ceil_div(width, chunk * boxes)

    merged_rows = tile.rows
    if splits * tile.rows > tuned.box_words_per_thread * tile.threads:
        merged_rows = min(round_up(ceil_div(tile.rows, splits), _LINE_WORDS), tile.rows)
    column, first, _ = shape.strides[0]
    is_interleaved = first == 1 and column == shape.sizes[0]
    side = 1 if column == 1 else tile.sides[0] if is_interleaved else tile.rows
    writing, aligns = _writing(shape, tile, chunk)
    return BoxPlan(
        tile.sides,
        tile.threads,
        counts,
        groups,
        at_once,
        splits,
        boxes,
        chunk,
        clustered and splits > 1,
        merged_rows,
        _layouts(shape, chunk, tile.sides),
        Mapping(side, tile.threads // tile.rows),
        writing,
        aligns,
    )
