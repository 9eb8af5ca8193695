"""Launches wgmma.cu, with the kernels that prepare its operands and repair its result."""

from dataclasses import replace

import torch

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.core.tensor_map import ROW_BYTES
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.cuda import double, split, tuning
from rafters.linalg.matmul.cuda.boxes import Boxed, readable, writable
from rafters.linalg.matmul.cuda.launches import packed, product, program
from rafters.linalg.matmul.cuda.repack import repacked
from rafters.linalg.matmul.problem import Problem

LARGEST_SIZE = 2**30 - 1024
"""Coordinates have 32 bits, split operands are twice as deep, and tiles overhang."""
_STEP_DEPTH = 16
_BAND_ROWS = 2048


def refusal(problem: Problem) -> str | None:
    sizes = (problem.rows, problem.columns, problem.depth, problem.tiles(64, 64))
    if max(sizes) > LARGEST_SIZE:
        return f"it takes up to {LARGEST_SIZE} rows, columns, tiles and depth, not {max(sizes)}"
    return None


def plan(problem: Problem) -> ChainPlan:
    if problem.is_float32:
        return _split_plan(problem)
    steps, buffers, operands = [], {}, []
    for x in (problem.a, problem.b):
        if (operand := readable(x)) is None:
            copy, step = repacked(problem, x)
            shape = (copy.count, copy.lines, copy.line_stride)
            buffers[copy.name] = Buffer(shape, copy.dtype, problem.device)
            steps.append(step)
            operand = Boxed(copy, False)
        operands.append(operand)
    a, b = operands
    multiply = Step(_launch(problem, a, b), (a.matrices.name, b.matrices.name, "out"))
    return problem.chain([*steps, multiply], **buffers)


def _split_plan(problem: Problem) -> ChainPlan:
    offsets = split.layout(problem)
    a, b = (Boxed(split.halves_of(x), False) for x in (problem.a, problem.b))
    steps = [
        split.step(problem),
        Step(_launch(problem, a, b), ("scratch", "scratch", "out", "scratch")),
        double.repair(problem, split.places(problem)),
    ]
    return problem.chain(steps, scratch=Buffer((offsets.end,), torch.int8, problem.device))


def _launch(problem: Problem, a: Boxed, b: Boxed) -> CudaLaunch:
    tile, out = tuning.tile_for(problem), writable(problem.out)
    element, sums = a.matrices.dtype, summation.fastest(problem)
    kernel = program(
        problem,
        "wgmma",
        Element=element,
        Result=problem.dtype,
        SPLIT=problem.is_float32,
        A_TRANSPOSED=a.transposed,
        B_TRANSPOSED=b.transposed,
        STORES_BOXES=out is not None,
        CONSUMERS=tile.rows // 64,
        COLUMNS=tile.columns,
        CLUSTER=tile.cluster,
        STAGES=tile.stages,
        SLOTS=tile.slots,
        SEGMENT=sums.segment * problem.dtype.itemsize // ROW_BYTES,
        CARRY_STEPS=sums.carry // _STEP_DEPTH,
        COMPENSATED=sums.compensated,
    )
    is_tf32 = element == torch.float32
    a_offset, b_offset = split.layout(problem)[:2] if problem.is_float32 else (0, 0)
    maps = (
        a.map(0, tile.rows, a_offset, is_tf32),
        b.map(1, tile.columns // tile.cluster, b_offset, is_tf32),
    )
    tasks = problem.tiles(tile.rows * tile.cluster, tile.columns)
    clusters = ceil_div(tasks, tuning.waves(problem, tile))
    cluster_rows = ceil_div(problem.rows, tile.rows * tile.cluster)
    seen = replace(problem, a=a.in_steps, b=b.in_steps, out=out.in_steps if out else problem.out)
    fields = (
        *product(seen),
        *(tasks, cluster_rows, ceil_div(problem.columns, tile.columns)),
        min(_BAND_ROWS // (tile.rows * tile.cluster), cluster_rows),
        *split.places(problem),
    )
    return CudaLaunch(
        gpu(problem),
        kernel,
        clusters * tile.cluster,
        (tile.rows // 64 + 1) * 4 * WARP,
        packed(fields),
        shared_bytes=tile.shared_bytes,
        cluster=tile.cluster,
        overlap=True,
        maps=(*maps, out.map(2, tuning.WARP_ROWS) if out else maps[0]),
    )
