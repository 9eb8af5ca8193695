"""Which axes of a volume are a kernel's rows, middle and columns, and the tile that goes with that.

A box has an even number of rows and a multiple of 8 columns, so the order decides how many scores
are wasted. It is only addressing, and each pass has its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from rafters.attention.cuda.strip.layout import fits
from rafters.attention.cuda.strip.variants import (
    ENDLESS,
    N_TILE,
    TILES,
    Kernel,
    Triple,
    Variant,
    box_grain,
    longest_box,
    variant_of,
)
from rafters.attention.problem import Problem
from rafters.attention.window import Window
from rafters.core.integers import round_up
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import specialized

# Among equals, the first measured fastest. Walking along the last axis was always slower.
_ORDERS = ((0, 1, 2), (1, 0, 2), (1, 2, 0))
_SHORT_WALK_COST = 1.1  # of rows that end after a few steps


class Oriented(NamedTuple):
    problem: Problem
    variant: Variant
    order: Sequence[int]


def oriented(problem: Problem, kernel: Kernel, saves_scores: bool = False) -> Oriented:
    """The one with the fewest scores that fits, if any does."""
    if len(problem.windows) < 3:
        return Oriented(
            problem, variant_of(problem, kernel, saves_scores), range(len(problem.windows))
        )
    # The choice is compiled in, so of the grid it heeds only a small number of levels.
    levels = problem.windows[0].group_length()
    lengths = (levels if levels <= N_TILE else ENDLESS, ENDLESS, ENDLESS)
    typical = tuple(
        w._replace(length=n, dilation=1) for w, n in zip(problem.windows, lengths, strict=True)
    )
    for order, tile in _ranked(specialized(typical), kernel == "key_gradient"):
        turned = permuted(problem, order)
        if fits(turned, variant := variant_of(turned, kernel, tile=tile)):
            break
    return Oriented(turned, variant, order)


@functools.lru_cache(256)
def _ranked(windows: tuple[Window, ...], owns_keys: bool) -> list[tuple[Triple, Triple]]:
    """A key pass also pays for its longest box of queries, which the other warps wait for."""

    def scores(choice: tuple[Triple, Triple]) -> float:
        order, tile = choice
        axes = tuple(windows[a] for a in order)
        boxes = [longest_box(axes, tile, False)]
        if owns_keys:
            endless = longest_box(tuple(w._replace(length=ENDLESS) for w in axes), tile, False)
            whole = map(round_up, (w.length for w in axes), box_grain(3))
            boxes = [tuple(map(min, endless, whole)), longest_box(axes, tile, True)]
        factor = 1 if axes[0].length == ENDLESS else _SHORT_WALK_COST
        return factor * prod(map(Window.tiles, axes, tile)) * sum(map(prod, boxes))

    return sorted(((order, tile) for order in _ORDERS for tile in TILES[3]), key=scores)


def permuted(problem: Problem, order: Sequence[int]) -> Problem:
    """With the grid's axes in this order."""
    return replace(
        problem,
        operands={name: x and permuted_spec(x, order) for name, x in problem.operands.items()},
        outputs={name: permuted_spec(x, order) for name, x in problem.outputs.items()},
        windows=tuple(problem.windows[a] for a in order),
    )


def permuted_spec(x: TensorSpec, order: Sequence[int]) -> TensorSpec:
    """The grid's axes, or a bias's, follow the first. What is saved has them as groups and again as
    positions, after the heads."""
    if "extra" in x.name or x.name == "drpb_parts":
        return x
    axes = [*range(len(x.shape))]
    for first in (2, 2 + len(order)) if x.name == "saved" else (1,):
        axes[first : first + len(order)] = (first + a for a in order)
    shape, strides = (tuple(sizes[a] for a in axes) for sizes in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides)
