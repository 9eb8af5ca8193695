"""The launchers of the strip kernels."""

from math import prod
from pathlib import Path

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import apply_scores, arguments, cost, splits
from rafters.attention.cuda.strip.layout import can_save_scores, grouped_queries, layout_of
from rafters.attention.cuda.strip.single_pass import launch as single_pass
from rafters.attention.cuda.strip.splits import Split
from rafters.attention.cuda.strip.variants import Variant, variant_of
from rafters.attention.problem import Problem
from rafters.core.arguments import Field, i32, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch, Launch


def forward(problem: Problem) -> list[CudaLaunch]:
    variant = variant_of(problem, "forward")
    return [_launch(problem, variant, cost.best_split(problem, variant), pdl=True)]


def backward(problem: Problem) -> list[Launch]:
    # Copying is much faster than reading element by element.
    problem, copies = packing.packed(problem, [] if problem["grad"].is_packed else ["grad"])
    saves_scores = can_save_scores(problem)
    one_pass = single_pass.launches_if_faster(problem, saves_scores)
    return [*copies, *(one_pass or _two_passes(problem, saves_scores))]


def _two_passes(problem: Problem, saves_scores: bool) -> list[CudaLaunch]:
    queries = variant_of(problem, "query_gradient", saves_scores)
    split = cost.best_split(problem, queries)
    saved = (*grouped_queries(problem), queries.saved_bytes)
    problem = arguments.with_scratch(problem, "saved", torch.uint8, saved)
    if "drpb" in problem.outputs:
        parts = (split.strips * split.parts // problem.heads, *problem["rpb"].shape)
        problem = arguments.with_scratch(problem, "drpb_parts", torch.float32, parts)
    if saves_scores and problem["q"].dtype == torch.float32:
        return [_launch(problem, queries, split, pdl=False), apply_scores.launch(problem)]
    keys = variant_of(problem, "key_gradient", saves_scores)
    passes = [(queries, split), (keys, cost.best_split(problem, keys))]
    # Blocks that start among many others, or among others of another size, leave gaps in the SMs.
    pdl = [cost.blocks_at_once(problem, split) for _, split in passes] in ([1, 1], [2, 2])
    return [_launch(problem, *x, pdl) for x in passes]


def _launch(problem: Problem, variant: Variant, split: Split, pdl: bool) -> CudaLaunch:
    return CudaLaunch(
        gpu(problem),
        Path(__file__).with_name(f"{variant.kernel}.cu"),
        f"attention_{variant.kernel}",
        _settings(problem, variant),
        arguments.pointers(problem),
        _fields(problem, variant, split),
        blocks=split.strips * split.parts,
        threads=prod(split.tiles) * variant.d_splits * WARP,
        shared_bytes=layout_of(problem, variant, split.tiles, split.staged).end,
        pdl=pdl,
    )


def _fields(problem: Problem, variant: Variant, split: Split) -> list[Field]:
    """Those of `Arguments` in arguments.cuh."""
    (rows, middle, width), (steps, long_parts, extra_steps) = split.staged, split.lengths
    layout, heads = (
        layout_of(problem, variant, split.tiles, split.staged),
        splits.own_heads(problem, variant),
    )
    return (
        arguments.operand_fields(problem, layout.bias, layout.drpb, heads, split.steps)
        + i32(tiles=split.tiles, blocks=split.blocks, staged=split.staged)
        + u32(per_row=ceil_div(2**32, middle * width), per_width=ceil_div(2**32, width))
        + u32(row_bytes=layout.own // rows, buffer_bytes=layout.own, split_d_start=layout.split_d)
        + i32(steps=steps, long_parts=long_parts, extra_steps=extra_steps)
    )


def _settings(problem: Problem, variant: Variant) -> dict[str, Setting]:
    operands = problem.operands
    packed = {
        f"{name.upper()}_PACKED": not (x := operands.get(name)) or x.is_packed
        for name in ("q", "k", "v", "out")
    }
    return arguments.operand_settings(problem, variant.kernel == "forward") | {
        "GQA": problem.heads != problem.key_heads,
        "BIAS_RUN": variant.bias_run,
        "BIAS_GRADIENT": variant.sums_bias_gradient,
        "LSE_GRADIENT": variant.kernel == "query_gradient" and operands["grad_lse"] is not None,
        "OWNS_KEYS": variant.owns_keys,
        "TILE": variant.tile,
        "BOX": variant.box,
        "STEP_TILES": variant.step_tiles,
        "REGISTERS": variant.registers,
        "D_SPLITS": variant.d_splits,
        "EXCHANGED_TILES": variant.exchanged_tiles,
        "OWN_SLOTS": variant.own_slots,
        "SAVED_SCORES": variant.score_bytes > 0,
        "SAVED_BYTES": variant.saved_bytes,
        "SPARE_BYTES": variant.spare_bytes,
        "WHOLE_BOX": variant.holds_whole_box,
        "ALTERNATES": variant.alternates,
        **packed,
    }
