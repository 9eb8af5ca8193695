"""Which tiles a kernel takes. They stay under 64 tokens of its own, and so clear of `wgmma`."""

from rafters.attention.triton import tiling as fused
from rafters.attention.triton.tiling import Sizes, Tiling
from rafters.attention.unfused.problem import Problem
from rafters.core.tuning import tuning

_MOST_SLOTS = 2**24  # a slot's offset is 32-bit, and a tile's pairs reach past the window

_KERNELS = ("scores", "gather", "spread")
_WIDEST_PIECE = 256
_TABLE_TOKENS, _TABLE_ENTRIES = 16, 128


def refusal(problem: Problem) -> str | None:
    if problem.slots > _MOST_SLOTS:
        return f"it takes up to {_MOST_SLOTS} scores for a query, not {problem.slots}"
    return fused.size_refusal(problem)


def choose(problem: Problem, kernel: str) -> Tiling:
    """`kernel` is one of `_KERNELS`, "drpb" or "dextra"."""
    rank = len(problem.windows)
    if kernel == "drpb":  # its other tile is a run of the table's entries
        return Tiling(fused.squarest(_TABLE_TOKENS, rank), (_TABLE_ENTRIES,), 0, 4, 1)
    piece = min(fused.padded(problem.dim), _WIDEST_PIECE)
    kind = [problem["k"].dtype.itemsize, max(32, piece)]
    table = tuning(problem.gpu, "triton_attention").unfused
    tuned = next(row[2:] for row in table if row[:2] == kind)
    if kernel == "dextra":
        return fused.against_all_queries(problem, Sizes(*tuned[-1]), piece)
    return fused.shaped(problem, Sizes(*tuned[_KERNELS.index(kernel)]), piece)
