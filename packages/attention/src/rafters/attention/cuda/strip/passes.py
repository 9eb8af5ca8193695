"""The launch of a kernel that walks down strips, from its variant and its split."""

from math import prod
from pathlib import Path

from rafters.attention.cuda.strip import arguments, splits
from rafters.attention.cuda.strip.layout import layout_of
from rafters.attention.cuda.strip.splits import Split
from rafters.attention.cuda.strip.variants import Variant, on_three_axes
from rafters.attention.problem import Problem
from rafters.core.arguments import Field, i32, u32
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch


def launch_of(problem: Problem, variant: Variant, split: Split, pdl: bool) -> CudaLaunch:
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
    drpb = problem.outputs.get("drpb")
    return (
        arguments.operand_fields(problem, layout.bias, layout.drpb, heads, split.steps)
        + i32(tiles=split.tiles, blocks=split.blocks, staged=split.staged)
        + u32(per_row=ceil_div(2**32, middle * width), per_width=ceil_div(2**32, width))
        + u32(row_bytes=layout.own // rows, buffer_bytes=layout.own, split_d_start=layout.split_d)
        + u32(extra_start=layout.extra)
        + i32(steps=steps, long_parts=long_parts, extra_steps=extra_steps)
        + i32(drpb_axes=on_three_axes(drpb.strides[1:] if drpb else (0,), 0))
    )


def _settings(problem: Problem, variant: Variant) -> dict[str, Setting]:
    operands = problem.operands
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
        "WRITES_PIECES": False,
        "ALTERNATES": variant.alternates,
        "MASKED": operands["mask"] is not None,
        "HAS_EXTRA": not variant.owns_keys and problem.extra_keys > 0,
        **arguments.packing_settings(problem),
    }
