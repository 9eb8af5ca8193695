"""Which tiles a kernel takes: their sizes from a measured table, their shapes by counting work."""

import functools
import itertools
from math import prod
from typing import NamedTuple

from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.device import MAX_BLOCKS
from rafters.core.integers import ceil_div, next_power_of_two, round_up
from rafters.core.symbolic import lift, specialized
from rafters.core.tuning import tuning

Shape = tuple[int, ...]
_Windows = tuple[Window, ...]
_Costs = tuple[float, ...]  # see the tuning record


class Sizes(NamedTuple):
    own: int  # tokens in a program's own tile
    other: int  # and in each tile of its halo
    warps: int
    stages: int


class Tiling(NamedTuple):
    own: Shape
    other: Shape
    piece: int  # how many value channels a program takes at a time
    warps: int
    stages: int


_KERNELS = ("forward", "dq", "dkdv")
_LONGEST_AXIS = 2**30  # positions are 32-bit, and some sums hold two
_WIDE_HEAD_BYTES = 100 << 10  # of shared memory, for the tuned 16-bit tiles at head dim 256
_WIDEST_HEAD_BYTES = 160 << 10  # and for float32 at head dim 512
_PIECE_BYTES = 512
_WIDEST_TILE = 256  # channels, in the tuned tiles
_LONG_AXIS = 256  # positions beyond two windows; more change the counts little
_AXIS_COST = 4  # to a mask, in positions along an axis


def size_refusal(problem: Problem) -> str | None:
    windows = problem.windows
    if (longest := lift(max, 0, *(w.length for w in windows))) >= _LONGEST_AXIS:
        return f"it takes axes shorter than {_LONGEST_AXIS}, not {longest}"
    rows = problem.batches * problem.heads * prod(w.dilation * w.group_length() for w in windows)
    if rows > MAX_BLOCKS:
        return f"it takes up to {MAX_BLOCKS} queries in all images and heads, not {rows}"
    return None


def refusal(problem: Problem) -> str | None:
    is_widest = problem.dim > _WIDEST_TILE and problem["k"].dtype.itemsize == 4
    if is_widest and problem.gpu and problem.gpu.shared_bytes_per_block < _WIDEST_HEAD_BYTES:
        return f"float32 at a head dim of {problem.dim} does not fit in this GPU's shared memory"
    return size_refusal(problem)


def has_small_window(problem: Problem) -> bool:
    most: int = tuning(problem.gpu, "triton_attention").small_window
    return prod(w.size for w in problem.windows) <= most


def choose(problem: Problem, kernel: str) -> Tiling:
    """`kernel` is one of `_KERNELS`, "drpb" or "dextra"."""
    sizes = _sizes(problem, kernel)
    if kernel == "dextra":
        return against_all_queries(problem, sizes, piece_of(problem))
    return shaped(problem, sizes, piece_of(problem))


def shaped(problem: Problem, sizes: Sizes, piece: int) -> Tiling:
    costs = tuple(tuning(problem.gpu, "triton_attention").costs)
    windows = tuple(window.bucketed(problem.bucket_bits) for window in problem.windows)
    own, other = specialized(lift(_best_shapes, windows, *sizes[:2], costs))
    return Tiling(own, other, piece, sizes.warps, sizes.stages)


def against_all_queries(problem: Problem, sizes: Sizes, piece: int) -> Tiling:
    """A program owns a row of additional keys."""
    other = squarest(sizes.other, len(problem.windows))
    return Tiling((sizes.own,), other, piece, sizes.warps, sizes.stages)


def padded(dim: int) -> int:
    return max(16, next_power_of_two(dim))


def forward_work(problem: Problem) -> tuple[int, float]:
    """Its programs, and about how many scores each computes."""
    tiles, programs = choose(problem, "forward"), problem.batches * problem.heads
    keys = 1.0
    for window, own, other in zip(problem.windows, tiles.own, tiles.other, strict=True):
        (group,) = _groups((window,), [min(window.group_length(), 2 * window.size + _LONG_AXIS)])
        counted, steps, _ = _counts(group, own, other)
        programs *= window.dilation * window.tiles(own)
        keys *= steps / counted * other
    return programs, prod(tiles.own) * (keys + round_up(problem.extra_keys, prod(tiles.other)))


def piece_of(problem: Problem) -> int:
    """Wider values would not fit the registers. Each piece repeats the work on Q and K, so it is
    no narrower than those."""
    widest = max(_PIECE_BYTES // problem["k"].dtype.itemsize, padded(problem.dim))
    return min(padded(problem.value_dim), widest)


def squarest(tokens: int, rank: int) -> Shape:
    return min(_shapes(tokens, rank), key=sum)


def _sizes(problem: Problem, kernel: str) -> Sizes:
    widths = [padded(problem.dim), piece_of(problem)]
    itemsize, dim = problem["q"].dtype.itemsize, max(32, *widths)
    tuned, keys = tuning(problem.gpu, "triton_attention"), prod(w.size for w in problem.windows)
    modest = Sizes(*next(row[2] for row in tuned.modest if row[:2] == [itemsize, dim]))
    is_small = (itemsize, dim) == (2, 32) and has_small_window(problem)
    is_cramped = dim > 128 and problem.gpu and problem.gpu.shared_bytes_per_block < _WIDE_HEAD_BYTES
    is_safe = dim <= _WIDEST_TILE and (
        itemsize == 4 or (_is_regular(problem, widths) and not is_cramped)
    )
    if kernel not in _KERNELS or (is_small and problem.operands["rpb"]) or not is_safe:
        return modest
    if dim > tuned.large_tiles_max_dim:
        keys = min(keys, tuned.small_window)
    rows = [row[2:] for row in tuned.tiles if row[:2] == [itemsize, dim]]
    _, *sizes = next((row for row in rows if keys <= row[0]), rows[-1])
    return Sizes(*sizes[_KERNELS.index(kernel)])


def _is_regular(problem: Problem, widths: list[int]) -> bool:
    """Whether all tiles are copied 16 bytes at a time into one layout of shared memory.

    Where layouts mix, Triton 3.6's ptxas (12.8) can build a `wgmma` descriptor from a register
    that it never set, and the result is silently wrong.
    """
    names = ("q", "k", "v", "extra_k", "extra_v", "out", "grad")
    operands = filter(None, map(problem.operands.get, names))
    is_one_swizzle = widths[0] == widths[1] or min(widths) >= 64
    return is_one_swizzle and all(x.is_packed for x in operands)


@functools.lru_cache(maxsize=1024)
def _best_shapes(windows: _Windows, own: int, other: int, costs: _Costs) -> tuple[Shape, Shape]:
    """A shape is compiled in, so a grid gets the best of those that suit three typical grids."""
    sizes = [w.size for w in windows]
    long = [2 * size + _LONG_AXIS for size in sizes]
    third = [sizes[0], *long[1:]] if len(sizes) == 3 else [max(size, 14) for size in sizes]
    typical = (long, [max(size, 8) for size in sizes], third)
    candidates = [_best_for(_groups(windows, lengths), own, other, costs) for lengths in typical]
    lengths = [min(w.group_length(), n) for w, n in zip(windows, long, strict=True)]
    actual = _groups(windows, lengths)
    return min(candidates, key=lambda shapes: _cost(costs, actual, *shapes))


def _groups(windows: _Windows, lengths: list[int]) -> _Windows:
    return tuple(w._replace(length=n, dilation=1) for w, n in zip(windows, lengths, strict=True))


@functools.lru_cache(maxsize=1024)
def _best_for(groups: _Windows, own: int, other: int, costs: _Costs) -> tuple[Shape, Shape]:
    pairs = itertools.product(_shapes(own, len(groups)), _shapes(other, len(groups)))
    return min(pairs, key=lambda shapes: _cost(costs, groups, *shapes))


def _shapes(tokens: int, rank: int) -> list[Shape]:
    """Those with the cheapest masks come first, and so win ties: few axes, and short ones."""
    sides = [1 << bits for bits in range(tokens.bit_length())]
    shapes = (shape for shape in itertools.product(sides, repeat=rank) if prod(shape) == tokens)
    return sorted(shapes, key=lambda shape: sum(side + _AXIS_COST for side in shape if side > 1))


def _cost(costs: _Costs, groups: _Windows, own: Shape, other: Shape) -> float:
    programs, steps, loaded = map(prod, zip(*map(_counts, groups, own, other), strict=True))
    return float(costs[0] * programs + steps + costs[1] * loaded / prod(other))


@functools.lru_cache(maxsize=4096)
def _counts(group: Window, own: int, other: int) -> tuple[int, int, int]:
    """Along one axis: the own tiles, and the tiles and tokens of all their halos."""
    starts = range(0, group.length, own)
    halos = [len(group.halo(range(i, min(i + own, group.length)))) for i in starts]
    return len(halos), sum(ceil_div(halo, other) for halo in halos), sum(halos)
