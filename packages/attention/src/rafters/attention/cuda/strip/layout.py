"""A block's shared memory: the halo buffer, own tiles, split-D exchange buffers and bias tables."""

from math import prod
from typing import NamedTuple

from rafters.attention.cuda.strip.variants import (
    N_TILE,
    TILE_TOKENS,
    Triple,
    Variant,
    axes_of,
    longest_halo,
    token_bytes,
)
from rafters.attention.problem import Problem
from rafters.core.device import WARP
from rafters.core.integers import round_up
from rafters.core.symbolic import lift

_SPARE_BYTES = 16


class Layout(NamedTuple):
    """Where each part starts, in bytes. The halo buffer comes first."""

    own: int
    split_d: int
    bias: int
    drpb: int
    end: int


def record_bytes(problem: Problem) -> int:
    return 2 * token_bytes(problem) + _SPARE_BYTES


def largest_box(problem: Problem, variant: Variant) -> Triple:
    if not variant.owns_keys:
        return variant.box
    sizes = map(longest_halo, axes_of(problem), variant.tile, [True] * 3)
    return tuple(map(round_up, sizes, variant.box))


def least_staged(problem: Problem, variant: Variant, tiles: Triple) -> Triple:
    """The most positions that one iteration needs."""
    sizes = []
    for axis, (window, tile, box, count) in enumerate(
        zip(axes_of(problem), variant.tile, largest_box(problem, variant), tiles, strict=True)
    ):
        if variant.owns_keys:
            size = lift(max, longest_halo(window, count * tile, True), box)
            sizes.append(round_up(size, variant.box[0]) if axis == 0 else size)
        else:
            size = box + round_up((count - 1) * tile, window.stride)
            crosses_borders = axis == 0 and variant.sums_bias_gradient
            most = lift(max, window.group_length(), box)
            sizes.append(size if crosses_borders else lift(min, size, most))
    return tuple(sizes)


def _bias_bytes(problem: Problem, variant: Variant) -> tuple[int, int]:
    """Of a table, and of each margin that `Bias` in `panel.cuh` reads."""
    if not (rpb := problem.operands["rpb"]):
        return 0, 0
    n_tile = N_TILE if len(problem.windows) == 1 else prod(rpb.shape[2:])
    return 4 * prod(rpb.shape[1:]), 4 * ((variant.bias_run - 1) * n_tile + 4)


def layout_of(problem: Problem, variant: Variant, tiles: Triple, staged: Triple) -> Layout:
    count, (table, margin) = prod(tiles), _bias_bytes(problem, variant)
    own = prod(staged) * record_bytes(problem)
    split_d = own + count * variant.own_slots * TILE_TOKENS * token_bytes(problem)
    bias = split_d + count * variant.d_splits * variant.exchanged_tiles * WARP * 16 + margin
    drpb = bias + table + margin
    return Layout(own, split_d, bias, drpb, drpb + count * table * variant.sums_bias_gradient)
