"""Launches the Triton kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch

from rafters.core.integers import ceil_div, round_up
from rafters.core.plan import Buffer, ChainPlan, Step
from rafters.core.triton_launch import Constant, Integer, Pointer, Scalar, TritonLaunch
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.problem import Matrices, Problem
from rafters.linalg.matmul.triton.double import matmul_double
from rafters.linalg.matmul.triton.mma import matmul_mma
from rafters.linalg.matmul.triton.prepare import matmul_round, matmul_split
from rafters.linalg.matmul.triton.scales import FIELDS, GROUPS

DOUBLE_TILE = 64
_PADDING = 32
_WIDEST_BYTES = 144 << 10
_SCALES = Pointer(torch.float32, aligned=True)
_VERDICT = Pointer(torch.int32, aligned=True)
_EXTRAS = {"a_scales": _SCALES, "b_scales": _SCALES, "verdict": _VERDICT}
_NO_EXTRAS = (None,) * len(_EXTRAS)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tile_for(problem: Problem) -> Tile:
    """The largest that fits in shared memory, and leaves few SMs without one."""
    sums, depth = summation.careful(problem), 128 // problem.dtype.itemsize
    if problem.is_float32:
        tiles = [Tile(128, 64, sums.carry, 8, 4), Tile(64, 64, sums.carry, 4, 4)]
    else:
        tiles = [Tile(128, 128, depth, 8, 3), Tile(64, 64, depth, 4, 4)]
    if problem.gpu is None:
        return tiles[-1]
    if not sums.segment and problem.gpu.shared_bytes_per_block >= _WIDEST_BYTES:
        tiles.insert(0, Tile(128, 256, depth, 8, 3))
    enough = problem.gpu.sm_count * 3 // 4
    fitting = (t for t in tiles if t.rows <= problem.rows and t.columns <= problem.columns)
    return next((t for t in fitting if problem.tiles(t.rows, t.columns) >= enough), tiles[-1])


def in_double(problem: Problem) -> ChainPlan:
    return problem.chain([Step(_double(problem, None), ("a", "b", "out", *_NO_EXTRAS))])


def on_tensor_cores(problem: Problem) -> ChainPlan:
    tile, steps, buffers = tile_for(problem), [], {}
    tiles, seen = problem.tiles(tile.rows, tile.columns), problem
    if problem.dtype == torch.float32:
        (a, of_a, a_buffers), (b, of_b, b_buffers) = (
            _prepared(problem, x) for x in (problem.a, problem.b)
        )
        seen, steps, buffers = replace(problem, a=a, b=b), [of_a, of_b], a_buffers | b_buffers

    launch = TritonLaunch(
        problem.gpu,
        matmul_mma,
        tiles,
        tile.warps,
        [*_pointers(seen), *(_EXTRAS.values() if problem.is_float32 else _NO_EXTRAS)],
        _product(seen),
        {
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": tile.depth,
            "SEGMENT": summation.careful(problem).segment,
        },
        tile.stages,
    )
    names = (seen.a.name, seen.b.name, "out")
    if not problem.is_float32:
        return problem.chain([*steps, Step(launch, (*names, *_NO_EXTRAS))], **buffers)
    steps += [
        Step(launch, (*names, *_EXTRAS)),
        Step(_double(problem, tile), ("a", "b", "out", *_EXTRAS)),
    ]
    verdict = Buffer((GROUPS.value + tiles,), torch.int32, problem.device)
    return problem.chain(steps, **buffers, verdict=verdict)


def _prepared(problem: Problem, x: Matrices) -> tuple[Matrices, Step, dict[str, Buffer]]:
    """A float32 operand, split or rounded: how it lies, the step that writes it, and where."""
    padded, name, splits = round_up(x.length, _PADDING), f"packed_{x.name}", problem.is_float32
    dtype, line_stride = (torch.float16, 2 * padded) if splits else (torch.float32, padded)
    copy = replace(x.packed(name, dtype, line_stride), length=padded)
    buffers = {name: Buffer((x.count, x.lines, line_stride), dtype, problem.device)}
    if splits:
        shape = (x.count, x.lines, FIELDS.value)
        buffers[f"{x.name}_scales"] = Buffer(shape, torch.float32, problem.device)
    lines, depth = (64, 64) if not splits else (8, 256) if x.step == 1 else (16, 256)
    sizes = (_integer(x.lines, 4), _integer(x.length, 4), _integer(padded, 8))
    launch = TritonLaunch(
        problem.gpu,
        matmul_split if splits else matmul_round,
        x.count * ceil_div(x.lines, lines) * (1 if splits else ceil_div(padded, depth)),
        8,
        [_pointer(x), _pointer(copy), *([_SCALES, _VERDICT] if splits else [])],
        [*sizes, x.batch_sizes, _strides(x)],
        {"LINES": lines, "DEPTH": depth},
    )
    return copy, Step(launch, (x.name, *buffers, *(["verdict"] if splits else []))), buffers


def _double(problem: Problem, flagged: Tile | None) -> TritonLaunch:
    return TritonLaunch(
        problem.gpu,
        matmul_double,
        problem.tiles(DOUBLE_TILE, DOUBLE_TILE),
        4,
        [*_pointers(problem), *(_EXTRAS.values() if flagged else _NO_EXTRAS)],
        _product(problem),
        {"TILE": DOUBLE_TILE, "DEPTH": 16, "FLAGGED": tuple(flagged[:2]) if flagged else ()},
    )


def _pointer(x: Matrices) -> Pointer:
    return Pointer(x.dtype, aligned=x.misalignment == 0)


def _pointers(problem: Problem) -> list[Pointer]:
    return [_pointer(x) for x in (problem.a, problem.b, problem.out)]


def _integer(value: int, run: int) -> Integer:
    """Whole runs of 16 bytes let the compiler widen its loads."""
    return Integer(value, 64, run if value % run == 0 else 1)


def _strides(x: Matrices) -> tuple[Scalar, ...]:
    run = 16 // x.dtype.itemsize
    plane = (Constant(1) if n == 1 else _integer(n, run) for n in x.strides[:2])
    return (*plane, *(_integer(n, run) for n in x.batch_strides))


def _scale_strides(x: Matrices) -> tuple[Scalar, ...]:
    return tuple(_integer(n, 1) for n in x.packed("scales", x.dtype, FIELDS.value).strides)


def _product(problem: Problem) -> list[Scalar]:
    run = 16 // problem.a.dtype.itemsize
    return [
        tuple(_integer(n, run) for n in (problem.rows, problem.columns, problem.depth)),
        problem.batch_sizes,
        *(_strides(x) for x in (problem.a, problem.b, problem.out)),
        tuple(_scale_strides(x) for x in (problem.a, problem.b)),
    ]
