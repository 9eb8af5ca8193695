"""Which tiles a kernel takes. They stay under 64 tokens of its own, and so clear of `wgmma`."""

from rafters.attention.checks import MAX_DIM
from rafters.attention.triton import tiling as fused
from rafters.attention.triton.tiling import Sizes, Tiling
from rafters.attention.unfused.problem import Problem
from rafters.core.integers import next_power_of_two

_MOST_SLOTS = 2**24  # a slot's offset is 32-bit, and a tile's pairs reach past the window

# By bytes per element and padded head dim, the sizes of each of `_KERNELS`.
_KERNELS = ("scores", "gather", "spread")
_TUNED = {
    (2, 32): ((16, 32, 1, 2), (16, 32, 1, 2), (32, 32, 1, 2)),
    (2, 64): ((32, 32, 2, 2), (16, 16, 1, 2), (16, 32, 1, 2)),
    (2, 128): ((32, 32, 2, 2), (32, 32, 2, 2), (16, 16, 1, 2)),
    (2, 256): ((16, 32, 4, 2), (16, 32, 4, 2), (16, 32, 4, 2)),
    (4, 32): ((16, 32, 1, 2), (16, 16, 1, 2), (32, 16, 1, 2)),
    (4, 64): ((16, 32, 1, 2), (16, 16, 1, 2), (32, 16, 1, 2)),
    (4, 128): ((16, 16, 1, 2), (16, 16, 1, 2), (16, 16, 1, 2)),
    (4, 256): ((16, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}
_TABLE_TOKENS, _TABLE_ENTRIES = 16, 128


def refusal(problem: Problem) -> str | None:
    if problem.dim > MAX_DIM:
        return f"it takes head dims up to {MAX_DIM}, not {problem.dim}"
    if problem.slots > _MOST_SLOTS:
        return f"it takes up to {_MOST_SLOTS} scores for a query, not {problem.slots}"
    return fused.refusal(problem)


def choose(problem: Problem, kernel: str) -> Tiling:
    """`kernel` is one of `_KERNELS`, "drpb" or "dmore"."""
    rank = len(problem.windows)
    if kernel == "drpb":  # its other tile is a run of the table's entries
        return Tiling(fused.squarest(_TABLE_TOKENS, rank), (_TABLE_ENTRIES,), 4, 1)
    kind = problem["k"].dtype.itemsize, max(32, next_power_of_two(problem.dim))
    if kernel == "dmore":
        return fused.against_all_queries(Sizes(*_TUNED[kind][-1]), rank)
    sizes = Sizes(*_TUNED[kind][_KERNELS.index(kernel)])
    shapes = fused.best_shapes(problem.windows, sizes.own, sizes.other)
    return Tiling(*shapes, sizes.warps, sizes.stages)
