"""Tile sizes and launches of the Triton kernels."""

import torch
import triton.language as tl

from rafters.core.integers import ceil_div, clamp, is_power_of_two, next_power_of_two
from rafters.core.layout import View
from rafters.core.plan import ChainPlan, Step
from rafters.core.triton_launch import Constant, Pointer, Scalar, TritonLaunch
from rafters.linalg.hadamard import passes
from rafters.linalg.hadamard.passes import Pass
from rafters.linalg.hadamard.problem import Problem, Strided
from rafters.linalg.hadamard.transform import Quantizer
from rafters.linalg.hadamard.triton.codes import hadamard_groups
from rafters.linalg.hadamard.triton.tile import STEP, hadamard_tile

_LARGEST_TILE = 32768  # what a block's registers hold
_LEAST_TILE = 2048
_PER_WARP = 1024
_RESULT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def tile_refusal(problem: Problem) -> str | None:
    return _refusal([passes.unfused_pass(problem)])


def passes_refusal(problem: Problem) -> str | None:
    return _refusal(passes.several_passes(problem))


def in_tiles(problem: Problem) -> ChainPlan:
    work = passes.single_pass(problem)
    if quantizer := problem.quantizer:
        widest = 1 << work.bits if work.base else _LARGEST_TILE
        if not is_power_of_two(quantizer.group_size) or quantizer.group_size > widest:
            work = passes.unfused_pass(problem)
    return passes.chained(problem, [_step(work)], _quantize)


def in_passes(problem: Problem) -> ChainPlan:
    return passes.chained(problem, [*map(_step, passes.several_passes(problem))], _quantize)


def _refusal(works: list[Pass]) -> str | None:
    for work in works:
        if (tile := _rows(work) * _columns(work)) > _LARGEST_TILE:
            return f"its tile holds up to {_LARGEST_TILE} elements, not {tile}"
    return None


def _rows(work: Pass) -> int:
    return max(next_power_of_two(work.order), STEP.value) if work.base else 1


def _columns(work: Pass) -> int:
    group = work.quantizer.group_size if work.quantizer else 1
    return max(1 << work.bits, _LEAST_TILE // _rows(work), STEP.value, group)


def _step(work: Pass) -> Step:
    problem, segments, quantizer = work.problem, work.segments(), work.quantizer
    views = (segments.source, segments.target, segments.columns)
    sign_stride = work.signs.strides[0] if work.signs else 1
    scalars: list[Scalar] = [
        segments.count,
        problem.width,
        segments.sizes,
        *((view.column_stride, *view.batch_strides) for view in views),
        Constant(1) if sign_stride == 1 else sign_stride,
        work.base.strides if work.base else None,
        *work.factors,
        Constant(_RESULT_TYPES[work.result_dtype]),
    ]

    def run(view: View) -> int:
        return work.run_length(view) if view.column_stride == 1 else 0

    per_tile = _columns(work) >> work.bits
    scales = Pointer(torch.float32, True) if quantizer else None
    launch = TritonLaunch(
        problem.gpu,
        hadamard_tile,
        programs=ceil_div(segments.count, per_tile),
        warps=clamp(_rows(work) * _columns(work) // _PER_WARP, 1, 16),
        pointers=[*map(_pointer, (work.source, work.target, work.signs, work.base)), scales],
        scalars=scalars,
        constants={
            "ORDER": work.order,
            "ROWS": _rows(work),
            "SEGMENTS": per_tile,
            "BITS": work.bits,
            "SKIPPED": work.skipped,
            "GAP": work.gap,
            "SOURCE_RUN": run(segments.source),
            "TARGET_RUN": run(segments.target),
            "PADS": work.is_padded and work.is_first,
            "CUTS": work.is_padded and work.is_last,
            "INVERSE": problem.transform.inverse and bool(work.signs),
            "GROUP": quantizer.group_size if quantizer else 0,
            **_code_constants(quantizer),
        },
        stages=1,
    )
    return Step(launch, work.tensors)


def _quantize(problem: Problem, quantizer: Quantizer) -> TritonLaunch:
    count = problem.elements // quantizer.group_size
    columns = min(next_power_of_two(quantizer.group_size), _LEAST_TILE)
    groups = _LEAST_TILE // columns
    return TritonLaunch(
        problem.gpu,
        hadamard_groups,
        programs=ceil_div(count, groups),
        warps=4,
        pointers=[Pointer(dtype, True) for dtype in (problem.x.dtype, torch.int8, torch.float32)],
        scalars=[count, quantizer.group_size],
        constants={"GROUPS": groups, "COLUMNS": columns, **_code_constants(quantizer)},
    )


def _code_constants(quantizer: Quantizer | None) -> dict[str, bool]:
    return {
        "INT8": quantizer is not None and quantizer.dtype == torch.int8,
        "POW2": quantizer is not None and quantizer.pow2_scale,
    }


def _pointer(x: Strided | None) -> Pointer | None:
    """Codes are written as bytes."""
    if x is None:
        return None
    return Pointer(torch.int8 if x.dtype.itemsize == 1 else x.dtype, x.misalignment == 0)
