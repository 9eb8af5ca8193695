"""Tile sizes and launches of the Triton kernels."""

from math import prod

import torch
import triton.language as tl

from rafters.core.integers import ceil_div, clamp, is_power_of_two, next_power_of_two
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Constant, Scalar, TritonLaunch
from rafters.linalg.hadamard import passes
from rafters.linalg.hadamard.passes import Pass
from rafters.linalg.hadamard.problem import Problem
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


def in_tiles(problem: Problem) -> list[TritonLaunch]:
    work = passes.single_pass(problem)
    if quantizer := problem.quantizer:
        widest = 1 << work.bits if work.base else _LARGEST_TILE
        if not is_power_of_two(quantizer.group_size) or quantizer.group_size > widest:
            work = passes.unfused_pass(problem)
    return [_launch(work), *_quantize(work)]


def in_passes(problem: Problem) -> list[TritonLaunch]:
    works = passes.several_passes(problem)
    return [*map(_launch, works), *_quantize(works[-1])]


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


def _launch(work: Pass) -> TritonLaunch:
    problem, quantizer = work.problem, work.quantizer
    source, target, _ = views = work.segments()
    sign_stride = work.signs.strides[0] if work.signs else 1
    scalars: list[Scalar] = [
        work.segment_count,
        problem.width,
        source.batch_sizes,
        *(view.strides[::-1] for view in views),
        Constant(1) if sign_stride == 1 else sign_stride,
        work.base.strides if work.base else None,
        *work.factors,
        Constant(_RESULT_TYPES[work.result_dtype]),
    ]

    def pack(view: TensorSpec) -> int:
        return work.pack_size(view) if view.column_stride == 1 else 0

    per_tile = _columns(work) >> work.bits
    return TritonLaunch(
        problem.gpu,
        hadamard_tile,
        programs=ceil_div(work.segment_count, per_tile),
        warps=clamp(_rows(work) * _columns(work) // _PER_WARP, 1, 16),
        tensors=[*work.pointers.values()],
        scalars=scalars,
        constants={
            "ORDER": work.order,
            "ROWS": _rows(work),
            "SEGMENTS": per_tile,
            "BITS": work.bits,
            "SKIPPED": work.skipped,
            "GAP": work.gap,
            "SOURCE_PACK": pack(source),
            "TARGET_PACK": pack(target),
            "PADS": work.is_padded and work.is_first,
            "TRUNCATES": work.is_padded and work.is_last,
            "INVERSE": problem.transform.inverse and bool(work.signs),
            "GROUP": quantizer.group_size if quantizer else 0,
            **_code_constants(quantizer),
        },
        stages=1,
    )


def _quantize(last: Pass) -> list[TritonLaunch]:
    """The kernel that quantises, if the last pass does not."""
    problem, quantizer = last.problem, last.problem.quantizer
    if last.quantizer or not quantizer:
        return []
    count = prod(problem.x.shape) // quantizer.group_size
    columns = min(next_power_of_two(quantizer.group_size), _LEAST_TILE)
    groups, tensors = _LEAST_TILE // columns, [last.target, *problem.results]
    constants = {"GROUPS": groups, "COLUMNS": columns, **_code_constants(quantizer)}
    scalars, programs = [count, quantizer.group_size], ceil_div(count, groups)
    return [TritonLaunch(problem.gpu, hadamard_groups, tensors, scalars, constants, programs, 4)]


def _code_constants(quantizer: Quantizer | None) -> dict[str, bool]:
    return {
        "INT8": quantizer is not None and quantizer.dtype == torch.int8,
        "POW2": quantizer is not None and quantizer.pow2_scale,
    }
