"""The launches of the single-pass backward."""

from dataclasses import replace
from math import prod
from pathlib import Path

import torch

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import arguments
from rafters.attention.cuda.strip.single_pass import cost
from rafters.attention.cuda.strip.single_pass.tiling import TILES, Choice, Shape, tiling_of
from rafters.attention.cuda.strip.variants import axes_of, token_bytes
from rafters.attention.problem import Problem
from rafters.core.arguments import i32, u32
from rafters.core.backend import gpu
from rafters.core.device import WARP, Feature
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift, specialized, unpacked

_SUM_WARPS = 4


def shape_of(problem: Problem, could_save_scores: bool) -> Shape:
    return Shape(
        axes_of(problem),
        len(problem.windows),
        problem.batches,
        problem.heads,
        token_bytes(problem),
        biased=problem.operands["rpb"] is not None,
        sums_bias_gradient="drpb" in problem.outputs,
        could_save_scores=could_save_scores,
    )


def serves(problem: Problem) -> bool:
    return (
        gpu(problem).has(Feature.STMATRIX)
        and problem["q"].dtype != torch.float32
        and not (problem.wraps or problem.operands["mask"] or problem.extra_keys)
        and problem.heads == problem.key_heads
        and packing.are_packed(problem, "q", "k", "v", "out")
    )


def launches_if_faster(problem: Problem, could_save_scores: bool) -> list[CudaLaunch]:
    if not serves(problem):
        return []
    shape = shape_of(problem, could_save_scores)
    choice = cost.best_choice(shape, problem.bucket_bits, gpu(problem))
    return launches(problem, shape, choice) if choice else []


def launches(problem: Problem, shape: Shape, choice: Choice) -> list[CudaLaunch]:
    tiling = unpacked(lift(tiling_of, shape, choice, gpu(problem)))
    memory = tiling.memory
    if shape.sums_bias_gradient:
        parts = (tiling.blocks_per_head, *problem["rpb"].shape)
        problem = problem.with_scratch(TensorSpec.contiguous("drpb_parts", torch.float32, parts))
    operands = arguments.operand_fields(
        problem, memory.bias_start, memory.drpb_start, problem.heads, tiling.all_steps
    )
    settings = arguments.operand_settings(problem, is_forward=False) | {
        "OWNS_KEYS": True,
        "D_SPLITS": 1,
        "SPARE_BYTES": 0,
    }
    blocks = problem.heads * tiling.blocks_per_head
    kernel = CudaLaunch(
        gpu(problem),
        Path(__file__).with_name("single_pass.cu"),
        "attention_single_pass",
        settings
        | {
            "BIAS_GRADIENT": shape.sums_bias_gradient,
            "LSE_GRADIENT": problem.operands["grad_lse"] is not None,
            "TILE": TILES[shape.rank],
            "ROW_BAND": specialized(tiling.row_band),
            "REGISTERS": shape.registers,
        },
        arguments.pointers(problem),
        operands
        + i32(tiles=tiling.tiles, blocks=tiling.blocks, overlap=tiling.overlap, shift=tiling.shift)
        + i32(behind=tiling.behind, band=tiling.band)
        + u32(key_step=tiling.key_step, query_step=tiling.query_step)
        + i32(strips=tiling.strips, interleave=tiling.interleave, steps=tiling.steps)
        + u32(stage_bytes=memory.stage_bytes, ds_bytes=memory.ds_bytes)
        + u32(keys_start=memory.keys_start, own_start=memory.own_start, ds_start=memory.ds_start)
        + u32(schedule_start=memory.schedule_start, pairs_start=memory.pairs_start),
        blocks=blocks,
        threads=prod(tiling.tiles) * (1 + choice.walks) * WARP,
        shared_bytes=memory.end,
        # With four blocks to an SM, PDL measured up to 10% slower.
        pdl=blocks <= 2 * gpu(problem).sm_count,
    )
    if not shape.sums_bias_gradient:
        return [kernel]
    add_parts = replace(
        kernel,
        source=kernel.source.with_name("add_bias_parts.cu"),
        kernel="attention_add_bias_parts",
        settings={x: settings[x] for x in ("RANK", "SIZE", "BIASED", "BiasType", "OWNS_KEYS")},
        arguments=operands,
        blocks=ceil_div(prod(problem["rpb"].shape), _SUM_WARPS),
        threads=_SUM_WARPS * WARP,
        shared_bytes=0,
        pdl=True,
    )
    return [kernel, add_parts]
