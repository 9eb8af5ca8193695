"""Launches tile.cu."""

import struct
from pathlib import Path

import torch

from rafters.core.backend import gpu
from rafters.core.compiler import Program, Setting
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import merged_axes
from rafters.core.plan import Step
from rafters.linalg.hadamard.cuda.banks import swizzle
from rafters.linalg.hadamard.cuda.schedule import (
    Schedule,
    part_size,
    shared_bytes,
    words_before_peaks,
)
from rafters.linalg.hadamard.passes import Pass, Segments

# How far ahead L2 is filled: past the tiles in flight. Much farther, and lines leave unused.
_PREFETCH_BYTES, _FAR_PREFETCH_BYTES = 4 << 20, 8 << 20
_LARGE_TILE_BYTES = 16 << 10
_TILES_FOR_TICKETS = 8  # of each block; they must repay the launch that clears the counter


def step(work: Pass, schedule: Schedule) -> Step:
    target, segments = gpu(work.problem), work.segments()
    tiles = ceil_div(segments.count, schedule.segments)
    resident = target.sm_count * schedule.blocks_per_sm
    draws = schedule.persistent and tiles >= _TILES_FOR_TICKETS * resident
    settings = tuple(_settings(work, schedule, segments).items())
    launch = CudaLaunch(
        target,
        Program(Path(__file__).with_suffix(".cu"), "hadamard_tile", target.arch, settings),
        min(tiles, resident) if schedule.persistent else tiles * schedule.cluster,
        schedule.threads,
        _arguments(work, segments),
        shared_bytes(work, schedule),
        schedule.cluster,
        overlap=True,
    )
    return Step(launch, [*work.tensors, "tickets" if draws else None])


def _settings(work: Pass, schedule: Schedule, segments: Segments) -> dict[str, Setting]:
    signs, base, quantizer = work.signs, work.base, work.quantizer
    inverse = work.problem.transform.inverse
    return {
        "Source": work.source.dtype,
        "Result": work.result_dtype,
        "Target": work.target.dtype,
        "Sign": signs.dtype if signs else torch.float32,
        "Base": base.dtype if base else torch.float32,
        "AXES": len(segments.sizes),
        "SOURCE_STRIDED": segments.source.column_stride != 1,
        "TARGET_STRIDED": segments.target.column_stride != 1,
        "SOURCE_RUN": work.run_length(segments.source),
        "TARGET_RUN": work.run_length(segments.target),
        "SIGN_RUN": work.sign_run_length(),
        "BASE_STRIDES": base.strides if base else (0, 0),
        "PADS": work.is_padded and work.is_first,
        "CUTS": work.is_padded and work.is_last,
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
        "AHEAD": _tiles_ahead(work, schedule),
        "SEGMENTS": schedule.segments,
        "THREADS": schedule.threads,
        "BLOCKS_PER_SM": schedule.blocks_per_sm,
        "CLUSTER": schedule.cluster,
        "PERSISTENT": schedule.persistent,
        "TENSOR_BASE": schedule.tensor_base,
        "OUTPUTS": schedule.outputs,
        "SWIZZLE": swizzle(schedule, work.bits, part_size(work, schedule)),
        "PEAKS_AT": words_before_peaks(work, schedule),
    }


def _tiles_ahead(work: Pass, schedule: Schedule) -> int:
    """0 if tiles are not aligned, consecutive runs of memory."""
    source, problem = work.source, work.problem
    tile_bytes = schedule.segments * work.size * source.dtype.itemsize
    (_, *outer), [(stride, *_)] = merged_axes(problem.shape, [source.strides])
    is_flat = stride == 1 and not (outer or work.gap or work.is_padded)
    if not is_flat or source.misalignment or tile_bytes % 16:
        return 0
    is_far = work.quantizer or tile_bytes >= _LARGE_TILE_BYTES
    return (_FAR_PREFETCH_BYTES if is_far else _PREFETCH_BYTES) // tile_bytes


def _arguments(work: Pass, segments: Segments) -> bytes:
    views = (segments.source, segments.target, segments.columns)
    integers = [
        *(stride for view in views for stride in (view.column_stride, *view.batch_strides)),
        *(word for size in segments.sizes for word in (size, (2**64 - 1) // size)),
        segments.count,
        work.problem.width,
        work.signs.strides[0] if work.signs else 0,
    ]
    return struct.pack(f"{len(integers)}Q 2f", *integers, *work.factors)
