"""Which tiles a kernel takes. They stay under 64 tokens of its own, and so clear of `wgmma`."""

from rafters.attention.checks import MAX_DIM
from rafters.attention.triton import tiling as fused
from rafters.attention.triton.tiling import Sizes, Tiling
from rafters.attention.unfused.problem import Problem
from rafters.core.integers import next_power_of_two
from rafters.core.tuning import tuning

_MOST_SLOTS = 2**24  # a slot's offset is 32-bit, and a tile's pairs reach past the window

_KERNELS = ("scores", "gather", "spread")
_TABLE_TOKENS, _TABLE_ENTRIES = 16, 128


def refusal(problem: Problem) -> str | None:
    if problem.dim > MAX_DIM:
        return f"it takes head dims up to {MAX_DIM}, not {problem.dim}"
    if problem.slots > _MOST_SLOTS:
        return f"it takes up to {_MOST_SLOTS} scores for a query, not {problem.slots}"
    return fused.refusal(problem)


def choose(problem: Problem, kernel: str) -> Tiling:
    """`kernel` is one of `_KERNELS`, "drpb" or "dextra"."""
    rank = len(problem.windows)
    if kernel == "drpb":  # its other tile is a run of the table's entries
        return Tiling(fused.squarest(_TABLE_TOKENS, rank), (_TABLE_ENTRIES,), 4, 1)
    kind = [problem["k"].dtype.itemsize, max(32, next_power_of_two(problem.dim))]
    table = tuning(problem.gpu, "triton_attention").unfused
    tuned = next(row[2:] for row in table if row[:2] == kind)
    if kernel == "dextra":
        return fused.against_all_queries(Sizes(*tuned[-1]), rank)
    return fused.shaped(problem, Sizes(*tuned[_KERNELS.index(kernel)]))
