"""What a strip kernel is compiled for: a warp's tile, its box, and its use of registers."""

import functools
from dataclasses import dataclass
from math import prod
from typing import Literal, TypeVar

import torch

from rafters.attention.cuda.packing import WIDEST_HEAD
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.integers import ceil_div, round_up
from rafters.core.symbolic import lift, specialized

Kernel = Literal["forward", "query_gradient", "key_gradient"]
KERNELS: tuple[Kernel, ...] = ("forward", "query_gradient", "key_gradient")
Triple = tuple[int, ...]
"""By axis: rows, middle, columns."""

N_TILE = 8
TILE_TOKENS = 16
ENDLESS = 2**20  # a length at which the borders hardly count
_NO_AXIS = Window(1, 1, 1, 1, False)
TILES: dict[int, list[Triple]] = {
    1: [(1, 1, 16)],
    2: [(4, 1, 4), (8, 1, 2), (2, 1, 8)],
    3: [(4, 2, 2), (2, 2, 4), (2, 4, 2), (4, 1, 4), (8, 1, 2), (2, 1, 8), (4, 4, 1)],
}
_OWN_TENSORS = {"forward": (1, 1), "query_gradient": (3, 2), "key_gradient": (2, 0)}
SECTOR_BYTES = 32
_MOST_HELD_N_TILES = 14
_LARGEST_SPLIT_BYTES = 256

_T = TypeVar("_T")


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    tile: Triple
    inner_box: Triple  # away from the borders
    box: Triple  # as compiled in; a box of queries is a multiple of it
    step_tiles: int  # how many n-tiles of scores a warp holds at a time
    registers: int
    d_splits: int  # how many warps share a tile's head dim
    stages_own: bool  # whether own tiles are prefetched into shared memory
    bias_run: int  # how many n-tiles share a bounds check of the bias; more need wider margins
    sums_bias_gradient: bool
    score_bytes: int  # of a query's P and dS, if the query pass saves them for the key pass
    holds_whole_box: bool  # whether the query pass keeps all its scores in registers
    alternates: bool  # whether it loads keys while it reads values, and the reverse

    @property
    def owns_keys(self) -> bool:
        return self.kernel == "key_gradient"

    @property
    def saves_scores(self) -> bool:
        return self.score_bytes > 0 and not self.owns_keys

    @property
    def own_slots(self) -> int:
        usual, fewer = _OWN_TENSORS[self.kernel]
        return (fewer if self.score_bytes or self.holds_whole_box else usual) * self.stages_own

    @property
    def saved_bytes(self) -> int:
        """Of a query in global memory: its scores in whole sectors, or its lse and delta."""
        return round_up(self.score_bytes, SECTOR_BYTES) or 8

    @property
    def spare_bytes(self) -> int:
        """Beside a staged token's two tensors. An odd multiple of 16 avoids bank conflicts."""
        return round_up(self.score_bytes * self.owns_keys, 16) | 16

    @property
    def exchanged_tiles(self) -> int:
        """How many n-tiles of scores two warps that split the head dim exchange at a time."""
        if self.saves_scores:  # it also gathers the scores of 8 queries there
            return max(4 * (self.d_splits > 1), ceil_div(self.saved_bytes + 16, 64))
        return self.step_tiles * (1 if self.kernel == "forward" else 2) * (self.d_splits > 1)


def on_three_axes(values: tuple[_T, ...], missing: _T) -> tuple[_T, ...]:
    *outer, columns = values
    return (*outer, *[missing] * (2 - len(outer)), columns)


def axes_of(problem: Problem) -> tuple[Window, ...]:
    return on_three_axes(problem.windows, _NO_AXIS)


def has_wide_values(problem: Problem) -> bool:
    return problem.value_dim > WIDEST_HEAD


def token_bytes(problem: Problem) -> int:
    """Of the wider of a key and a value, padded to 32 channels in each warp that shares it. Or of
    a piece of wide values."""
    if has_wide_values(problem):
        return _LARGEST_SPLIT_BYTES
    itemsize, dim = problem["q"].dtype.itemsize, max(int(problem.dim), int(problem.value_dim))
    return round_up(dim, 64 if dim * itemsize > _LARGEST_SPLIT_BYTES else 32) * itemsize


def score_bytes_of(problem: Problem) -> int:
    """Of a query's P and dS."""
    keys = prod(specialized(tuple(window.size for window in problem.windows)))
    return 2 * keys * problem["q"].dtype.itemsize


def panel_n_tiles(problem: Problem, box: Triple) -> int:
    return box[2] // N_TILE if len(problem.windows) == 1 else box[0]


def is_short_panel(problem: Problem, box: Triple) -> bool:
    """Whether a warp's registers hold S and dP of the whole box."""
    return prod(box) == panel_n_tiles(problem, box) * N_TILE <= _MOST_HELD_N_TILES * N_TILE


def longest_halo(window: Window, tokens: int, of_keys: bool) -> int:
    """Of any aligned run of so many queries, or keys."""
    return lift(_longest_halo, window, tokens, of_keys)


@functools.lru_cache(4096)
def _longest_halo(window: Window, tokens: int, of_keys: bool) -> int:
    """Past the first window, halos repeat with the stride, until a run meets the last window."""
    longest, near = 0, (window.size - 1) // tokens + window.stride + 1
    halo = window.queries_of if of_keys else window.halo
    for group in {0, window.dilation - 1}:
        length = window.group_length(group)
        starts = range(0, length, tokens)
        for start in {*starts[:near], starts[max(length - window.size, 0) // tokens], starts[-1]}:
            longest = max(longest, len(halo(range(start, min(start + tokens, length)), group)))
    return longest


def box_grain(rank: int) -> Triple:
    """P V takes two n-tiles at a time."""
    return (1, 1, 2 * N_TILE) if rank == 1 else (2, 1, N_TILE)


def longest_box(windows: tuple[Window, ...], tile: Triple, of_keys: bool) -> Triple:
    sizes = map(longest_halo, on_three_axes(windows, _NO_AXIS), tile, [of_keys] * 3)
    return tuple(map(round_up, sizes, box_grain(len(windows))))


def _box_on_any_grid(problem: Problem, tile: Triple, of_keys: bool = False) -> Triple:
    endless = tuple(window._replace(length=ENDLESS, dilation=1) for window in problem.windows)
    return longest_box(endless, tile, of_keys)


def _box_of_keys(problem: Problem, tile: Triple, is_steady: bool) -> Triple:
    """An axis of up to 8 positions gets a shorter one. So does one of up to 16, unless the box
    must keep its distance from the tile."""
    box = list(_box_on_any_grid(problem, tile))
    for axis, (window, grain) in enumerate(
        zip(axes_of(problem), box_grain(len(problem.windows)), strict=True)
    ):
        length = lift(max, round_up(window.group_length(), 4), N_TILE)
        if window != _NO_AXIS and length <= (N_TILE if is_steady else 2 * N_TILE):
            windows = window, window._replace(length=length, dilation=1)
            halo = lift(max, *(longest_halo(w, tile[axis], False) for w in windows))
            box[axis] = specialized(lift(min, box[axis], round_up(halo, grain)))
    return tuple(box)


def largest_box_of_queries(problem: Problem, tile: Triple) -> Triple:
    return longest_box(problem.windows, tile, of_keys=True)


def _tile(problem: Problem, minds_borders: bool) -> Triple:
    def scores(tile: Triple) -> int:
        return sum(prod(_box_on_any_grid(problem, tile, x)) for x in (False, minds_borders))

    return min(TILES[len(problem.windows)], key=scores)


def variant_of(
    problem: Problem, kernel: Kernel, saves_scores: bool = False, tile: Triple = ()
) -> Variant:
    """Thresholds timed on an H100. They avoid spills, whose loads queue behind `cp.async`."""
    size, is_float = token_bytes(problem), problem["q"].dtype == torch.float32
    is_forward, owns_keys = kernel == "forward", kernel == "key_gradient"
    is_backward = "grad" in problem.operands
    may_want_drpb = "drpb" in problem.outputs if is_backward else problem.operands["rpb"]
    sums_bias_gradient = kernel == "query_gradient" and bool(may_want_drpb)

    # With wide tokens an SM holds few warps, and the long boxes at a border make them all wait.
    minds_borders = size > 64 and (not is_float or has_wide_values(problem))
    tile = tile or _tile(problem, owns_keys and minds_borders)
    box = _box_of_keys(problem, tile, sums_bias_gradient)
    is_small = prod(box) <= (12 if is_forward else 20) * N_TILE
    if is_forward:
        step_tiles = 4 if is_float and size > 128 else 16
    else:
        step_tiles = 4 if not is_float and (size == 128 or (size == 64 and owns_keys)) else 2
    step_tiles = step_tiles if owns_keys else min(step_tiles, panel_n_tiles(problem, box))
    may_hold_box = saves_scores or (64 < size <= 256 and is_short_panel(problem, box))
    return Variant(
        kernel,
        tile,
        inner_box=box,
        box=box_grain(len(problem.windows)) if owns_keys else box,
        step_tiles=step_tiles,
        registers=255 if size > 64 else 128 if is_small and not sums_bias_gradient else 168,
        d_splits=2 if size > _LARGEST_SPLIT_BYTES else 1,
        stages_own=size <= 64 or (size <= 128 and (is_small or is_forward)),
        bias_run=2 if is_forward and size > 64 else step_tiles + 1,
        sums_bias_gradient=sums_bias_gradient,
        score_bytes=saves_scores * score_bytes_of(problem),
        holds_whole_box=kernel == "query_gradient" and may_hold_box and not problem.extra_keys,
        alternates=saves_scores and is_float and (size == 256 or sums_bias_gradient or box[0] > 8),
    )
