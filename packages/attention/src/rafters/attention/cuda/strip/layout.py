"""A block's shared memory: the halo buffer, own tiles, split-D exchange buffers, additional keys
and bias tables."""

from math import prod
from typing import NamedTuple

import torch

from rafters.attention.cuda.strip.variants import (
    N_TILE,
    TILE_TOKENS,
    Triple,
    Variant,
    axes_of,
    has_wide_values,
    is_short_panel,
    largest_box_of_queries,
    longest_halo,
    panel_n_tiles,
    token_bytes,
    variant_of,
)
from rafters.attention.problem import Problem
from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import round_up
from rafters.core.symbolic import lift

_MOST_N_TILES = 32  # a bit for each, in one word
_LEAST_DIM_TO_SAVE = 64  # below it, saved scores gain nothing
_MOST_KEY_SUMS = 9 * 128  # rows of a window times channels


class Layout(NamedTuple):
    """Where each part starts, in bytes. The halo buffer comes first."""

    own: int
    split_d: int
    extra: int
    bias: int
    drpb: int
    end: int


def record_bytes(problem: Problem, variant: Variant) -> int:
    return (1 if has_wide_values(problem) else 2) * token_bytes(problem) + variant.spare_bytes


def largest_box(problem: Problem, variant: Variant) -> Triple:
    return largest_box_of_queries(problem, variant.tile) if variant.owns_keys else variant.box


def least_staged(problem: Problem, variant: Variant, tiles: Triple) -> Triple:
    """The most positions that one iteration needs. Records come in pairs along the columns."""
    sizes = []
    for axis, (window, tile, box, count) in enumerate(
        zip(axes_of(problem), variant.tile, largest_box(problem, variant), tiles, strict=True)
    ):
        if variant.owns_keys:
            size = lift(max, longest_halo(window, count * tile, True), box)
            sizes.append(round_up(size, variant.box[0]) if axis == 0 else size)
        else:
            size = box + round_up((count - 1) * tile, window.stride)
            crosses_borders = window.wrap or (axis == 0 and variant.sums_bias_gradient)
            most = lift(max, window.group_length(), box)
            sizes.append(size if crosses_borders else lift(min, size, most))
    return (*sizes[:2], round_up(sizes[2], 2))


def _bias_bytes(problem: Problem, variant: Variant) -> tuple[int, int]:
    """Of a table, and of each margin that `Bias` in `panel.cuh` reads."""
    if not (rpb := problem.operands["rpb"]):
        return 0, 0
    n_tile = N_TILE if len(problem.windows) == 1 else prod(rpb.shape[2:])
    return 4 * prod(rpb.shape[1:]), 4 * ((variant.bias_run - 1) * n_tile + 4)


def layout_of(problem: Problem, variant: Variant, tiles: Triple, staged: Triple) -> Layout:
    count, (table, margin) = prod(tiles), _bias_bytes(problem, variant)
    own = prod(staged) * record_bytes(problem, variant)
    split_d = own + count * variant.own_slots * TILE_TOKENS * token_bytes(problem)
    extra = split_d + count * variant.d_splits * variant.exchanged_tiles * WARP * 16
    extra_records = 0 if variant.owns_keys else 2 * round_up(problem.extra_keys, 2 * N_TILE)
    bias = extra + extra_records * record_bytes(problem, variant) + margin
    drpb = bias + table + margin
    end = drpb + count * table * variant.sums_bias_gradient
    return Layout(own, split_d, extra, bias, drpb, end)


def fits(problem: Problem, variant: Variant) -> bool:
    """With one tile to a block."""
    layout = layout_of(problem, variant, (1, 1, 1), least_staged(problem, variant, (1, 1, 1)))
    n_tiles = panel_n_tiles(problem, largest_box(problem, variant))
    return n_tiles <= _MOST_N_TILES and layout.end <= gpu(problem).shared_bytes_per_block


def grouped_queries(problem: Problem) -> tuple[int, ...]:
    """How the query pass saves them: by dilation group, so that a halo's columns are contiguous."""
    groups = (window.dilation for window in problem.windows)
    positions = (window.group_length() for window in problem.windows)
    return (problem.batches, problem.heads, *groups, *positions)


def can_save_scores(problem: Problem) -> bool:
    """Where P and dS are smaller than Q, they take less traffic than the K and V they spare."""
    if len(problem.windows) != 2 or problem.dim < _LEAST_DIM_TO_SAVE:
        return False
    if problem.operands["mask"] or problem.extra_keys:
        return False
    queries, q = variant_of(problem, "query_gradient", saves_scores=True), problem["q"]
    if not is_short_panel(problem, queries.box) or queries.saved_bytes >= token_bytes(problem):
        return False
    saved_bytes = prod(grouped_queries(problem)) * queries.saved_bytes
    if saved_bytes >= prod(q.shape) * q.dtype.itemsize or not fits(problem, queries):
        return False
    if q.dtype == torch.float32:  # apply_scores.cu holds sums for each row of a window
        is_plain = problem.dim == problem.value_dim and problem.dim in (64, 128) and q.is_packed
        has_room = problem.windows[0].size * problem.dim <= _MOST_KEY_SUMS
        return is_plain and has_room and not problem.wraps
    return fits(problem, variant_of(problem, "key_gradient", saves_scores=True))
