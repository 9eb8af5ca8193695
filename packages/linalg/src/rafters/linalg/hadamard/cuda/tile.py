"""Launches tile.cu."""

from dataclasses import replace
from pathlib import Path

import torch

from rafters.core.arguments import f32, i64, u64
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec, merge_batch_axes
from rafters.core.plan import TILE_COUNTER
from rafters.core.tuning import tuning
from rafters.linalg.hadamard.cuda.banks import swizzle
from rafters.linalg.hadamard.cuda.schedule import (
    Schedule,
    part_size,
    shared_bytes,
    words_before_amaxes,
)
from rafters.linalg.hadamard.passes import Pass


def launch(work: Pass, schedule: Schedule) -> CudaLaunch:
    problem, (source, target, columns) = work.problem, work.segments()
    tiles = ceil_div(work.segment_count, schedule.segments)
    resident = gpu(problem).sm_count * schedule.blocks_per_sm
    least = tuning(problem.gpu, "hadamard").dynamic_tiles * resident
    is_dynamic = schedule.persistent and tiles >= least
    arguments = (
        i64(source=source.row_strides, target=target.row_strides, columns=columns.row_strides)
        + u64(axes=[{"size": n, "inverse": (2**64 - 1) // n} for n in source.batch_sizes])
        + u64(segments=work.segment_count)
        + i64(width=problem.width, sign_stride=work.signs.strides[0] if work.signs else 0)
        + f32(pre_scale=work.factors[0], post_scale=work.factors[1])
    )
    return CudaLaunch(
        gpu(problem),
        Path(__file__).with_suffix(".cu"),
        "hadamard_tile",
        _settings(work, schedule, source, target),
        work.pointers | {"tile_counter": TILE_COUNTER if is_dynamic else None},
        arguments,
        min(tiles, resident) if schedule.persistent else tiles * schedule.cluster,
        schedule.threads,
        shared_bytes(work, schedule),
        schedule.cluster,
    )


def _settings(
    work: Pass, schedule: Schedule, source: TensorSpec, target: TensorSpec
) -> dict[str, Setting]:
    """Most are fields of `Pass` and `Schedule`."""
    signs, base, quantizer = work.signs, work.base, work.quantizer
    inverse = work.problem.transform.inverse
    return {
        "Source": work.source.dtype,
        "Result": work.result_dtype,  # what sums are rounded to, before any quantisation
        "Target": work.target.dtype,
        "Sign": signs.dtype if signs else torch.float32,
        "Base": base.dtype if base else torch.float32,
        "AXES": len(source.batch_sizes),
        "SOURCE_STRIDED": source.column_stride != 1,
        "TARGET_STRIDED": target.column_stride != 1,
        "SOURCE_PACK": work.pack_size(source),
        "TARGET_PACK": work.pack_size(target),
        "SIGN_PACK": work.sign_pack_size(),
        "BASE_STRIDES": base.strides if base else (0, 0),
        "PADS": work.is_padded and work.is_first,  # columns beyond the width read as 0
        "TRUNCATES": work.is_padded and work.is_last,  # and are not written
        "SIGNS_FIRST": bool(signs) and not inverse,
        "SIGNS_LAST": bool(signs) and inverse,
        "GROUP": quantizer.group_size if quantizer else 0,
        "POW2": bool(quantizer and quantizer.pow2_scale),
        "ORDER": work.order,
        "BITS": work.bits,
        "SKIPPED": work.skipped,
        "GAP": work.gap,
        "ROUNDS": schedule.rounds,
        "LANE_STAGES": schedule.lane_stages,
        "PREFETCH_TILES": _tiles_ahead(work, schedule),
        "SEGMENTS": schedule.segments,
        "THREADS": schedule.threads,
        "BLOCKS_PER_SM": schedule.blocks_per_sm,
        "CLUSTER": schedule.cluster,
        "PERSISTENT": schedule.persistent,
        "TENSOR_BASE": schedule.tensor_base,
        "OUTPUTS": schedule.outputs,
        "SWIZZLE": swizzle(schedule, work.bits, part_size(work, schedule)),
        "AMAX_OFFSET": words_before_amaxes(work, schedule),
    }


def _tiles_ahead(work: Pass, schedule: Schedule) -> int:
    """0 if tiles are not aligned, consecutive runs of memory."""
    source, tuned = work.source, tuning(work.problem.gpu, "hadamard")
    tile_bytes = schedule.segments * work.size * source.dtype.itemsize
    (flat,) = merge_batch_axes(
        replace(source, shape=(*source.shape, 1), strides=(*source.strides, 0))
    )
    is_flat = flat.batch_strides == (1,) and not (work.gap or work.is_padded)
    if not is_flat or source.misalignment or tile_bytes % 16:
        return 0
    is_far = work.quantizer or tile_bytes >= tuned.large_tile_bytes
    return int(tuned.far_prefetch_bytes if is_far else tuned.prefetch_bytes) // tile_bytes
