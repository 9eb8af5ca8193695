"""What the kernel for wide values serves, and its launches."""

from dataclasses import replace
from math import ceil, prod
from pathlib import Path

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import splits
from rafters.attention.cuda.strip.layout import fits, grouped_queries, largest_box
from rafters.attention.cuda.strip.passes import launch_of
from rafters.attention.cuda.strip.splits import SCHEDULERS, Split
from rafters.attention.cuda.strip.variants import (
    KERNELS,
    N_TILE,
    SECTOR_BYTES,
    Kernel,
    Variant,
    panel_n_tiles,
    score_bytes_of,
    token_bytes,
    variant_of,
)
from rafters.attention.problem import Problem, rounded
from rafters.core.backend import gpu
from rafters.core.integers import round_up
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import specialized

_MOST_N_TILES = 32  # of a box, with a register for every 32 pairs
_WHOLE_ITERATION, _WAVES = 2, 4  # see `splits.splitter`
_UNHIDDEN_WARPS, _LATE_ROWS = 0.75, 0.4  # in the time that a scheduler gives one warp


def refusal(problem: Problem) -> str | None:
    wide = f"with a Dv over {packing.WIDEST_HEAD}"
    if problem.dim > (most := token_bytes(problem) // problem["q"].dtype.itemsize):
        return f"{wide} it takes a D up to {most}"
    has_options = problem.operands["rpb"] or problem.operands["mask"] or problem.extra_keys
    if has_options or problem.heads != problem.key_heads:
        return f"{wide} it takes no rpb, key_mask, additional keys or GQA"
    if not packing.are_packed(problem, "q", "k", "v"):
        return f"{wide} it needs dense, aligned rows"
    group_bytes = prod(w.group_length() for w in problem.windows) * saved_bytes(problem)
    if group_bytes >= 2**31 or prod(grouped_queries(problem)) * saved_bytes(problem) >= 2**36:
        return f"{wide} it saves scores, which would pass its offsets' 32 bits"
    for variant in (_variant(problem, kernel) for kernel in KERNELS):
        is_held = prod(largest_box(problem, variant)) <= _MOST_N_TILES * N_TILE
        if not (is_held and fits(problem, variant)):
            return f"{wide} the halo of this window is too large for it"
    return None


def forward(problem: Problem) -> list[CudaLaunch]:
    return [_launch(problem, "forward")]


def backward(problem: Problem) -> list[CudaLaunch]:
    saved = (*grouped_queries(problem), saved_bytes(problem))
    problem = problem.with_scratch(TensorSpec.contiguous("saved", torch.uint8, saved))
    return [_launch(problem, "query_gradient"), _launch(problem, "key_gradient")]


def saved_bytes(problem: Problem) -> int:
    return round_up(score_bytes_of(problem), SECTOR_BYTES)


def _variant(problem: Problem, kernel: Kernel) -> Variant:
    score_bytes = saved_bytes(problem) if kernel == "query_gradient" else 0
    return replace(variant_of(problem, kernel), step_tiles=2, score_bytes=score_bytes)


def _best_split(problem: Problem, variant: Variant) -> Split:
    """Each iteration loads its whole halo, so all of the next one's should have room."""

    def time(split: Split) -> tuple[float, int]:
        warps = split.resident * prod(split.tiles)
        has_late_rows = split.staged[0] < 2 * split.needed_rows
        iteration = ceil(warps / SCHEDULERS) + _UNHIDDEN_WARPS + _LATE_ROWS * has_late_rows
        waves = max(split.strips * split.steps / (split.resident * gpu(problem).sm_count), 1)
        tokens = split.resident * split.needed_rows * prod(split.staged[1:])
        return waves * iteration, tokens  # the second breaks ties

    typical, ranked = rounded(problem), []
    for shape in splits.block_shapes(typical, variant):
        if split_by := splits.splitter(typical, variant, shape):
            ranked.append((time(split_by(_WHOLE_ITERATION, _WAVES)), shape))
    shapes = (*(shape for _, shape in sorted(ranked)), (1, 1, 1))
    fitted = filter(None, (splits.splitter(problem, variant, shape) for shape in shapes))
    return next(fitted)(_WHOLE_ITERATION, _WAVES)


def _launch(problem: Problem, kernel: Kernel) -> CudaLaunch:
    variant = _variant(problem, kernel)
    launch = launch_of(problem, variant, _best_split(problem, variant), pdl=True)
    box = specialized(largest_box(problem, variant))
    n_tiles = panel_n_tiles(problem, box)
    settings = {"MOST_N_TILES": n_tiles, "MOST_PANELS": prod(box) // (n_tiles * N_TILE)}
    settings["SAVED_BYTES"] = saved_bytes(problem)
    return replace(
        launch,
        source=Path(__file__).with_suffix(".cu"),
        kernel="attention_wide_values",
        settings={**launch.settings, **settings, "WRITES_PIECES": kernel != "query_gradient"},
    )
