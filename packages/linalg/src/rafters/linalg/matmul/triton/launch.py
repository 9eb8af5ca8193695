"""Launches the Triton kernels."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rafters.core.integers import ceil_div, round_up
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Constant, Integer, Scalar, TritonLaunch
from rafters.core.tuning import tuning
from rafters.linalg.matmul import summation
from rafters.linalg.matmul.problem import Matrices, Problem
from rafters.linalg.matmul.triton.double import matmul_double
from rafters.linalg.matmul.triton.mma import matmul_mma
from rafters.linalg.matmul.triton.prepare import matmul_round, matmul_split
from rafters.linalg.matmul.triton.scales import FIELDS, GROUPS

_PADDING = 32
_WIDEST_BYTES = 144 << 10


class Tile(NamedTuple):
    rows: int
    columns: int
    k_size: int
    warps: int
    stages: int


def tile_for(problem: Problem) -> Tile:
    """The largest that fits in shared memory, and leaves few SMs without one."""
    summed, k_size = summation.careful(problem), 128 // problem.dtype.itemsize
    if problem.is_float32:
        tiles = [Tile(128, 64, summed.promote_k, 8, 4), Tile(64, 64, summed.promote_k, 4, 4)]
    else:
        tiles = [Tile(128, 128, k_size, 8, 3), Tile(64, 64, k_size, 4, 4)]
    if problem.gpu is None:
        return tiles[-1]
    if not summed.segment and problem.gpu.shared_bytes_per_block >= _WIDEST_BYTES:
        tiles.insert(0, Tile(128, 256, k_size, 8, 3))
    enough = problem.gpu.sm_count * 3 // 4
    fitting = (t for t in tiles if t.rows <= problem.m and t.columns <= problem.n)
    return next((t for t in fitting if problem.tiles(t.rows, t.columns) >= enough), tiles[-1])


def in_double(problem: Problem) -> list[TritonLaunch]:
    return [_double(problem, (), [None] * 3)]


def on_tensor_cores(problem: Problem) -> list[TritonLaunch]:
    tile, seen, copies = tile_for(problem), problem, []
    tiles = problem.tiles(tile.rows, tile.columns)
    extras: list[TensorSpec | None] = [None] * 3  # both operands' scales, and the repair info
    if problem.is_float32:
        extras = [
            x.packed(f"{x.name}_scales", x.dtype, FIELDS.value) for x in (problem.a, problem.b)
        ]
        extras.append(TensorSpec.contiguous("repair_info", torch.int32, (GROUPS.value + tiles,)))
    if problem.dtype == torch.float32:
        a, of_a = _prepared(problem, problem.a, extras[::2])
        b, of_b = _prepared(problem, problem.b, extras[1:])
        seen, copies = replace(problem, a=a, b=b), [of_a, of_b]
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, "TILE_K": tile.k_size}
    constants["SEGMENT"] = summation.careful(problem).segment
    tensors = [*seen.pointers.values(), *extras]
    product = TritonLaunch(
        problem.gpu, matmul_mma, tensors, _gemm(seen), constants, tiles, *tile[3:]
    )
    return [*copies, product, *([_double(problem, tile[:2], extras)] if problem.is_float32 else [])]


def _prepared(
    problem: Problem, x: Matrices, extras: list[TensorSpec | None]
) -> tuple[Matrices, TritonLaunch]:
    """A float32 operand, split or rounded, and the launch that writes it."""
    padded, splits = round_up(x.columns, _PADDING), problem.is_float32
    copy = x.packed(f"packed_{x.name}", torch.float16 if splits else x.dtype, padded * (1 + splits))
    mn, k = (64, 64) if not splits else (8, 256) if x.column_stride == 1 else (16, 256)
    sizes = (_integer(x.rows, 4), _integer(x.columns, 4), _integer(padded, 8))
    return copy.with_columns(padded), TritonLaunch(
        problem.gpu,
        matmul_split if splits else matmul_round,
        [x, copy, *(extras if splits else [])],
        [*sizes, x.batch_sizes, _strides(x)],
        {"TILE_MN": mn, "TILE_K": k},
        programs=x.count * ceil_div(x.rows, mn) * (1 if splits else ceil_div(padded, k)),
        warps=8,
    )


def _double(
    problem: Problem, flagged: tuple[int, ...], extras: list[TensorSpec | None]
) -> TritonLaunch:
    tile = tuning(problem.gpu, "matmul").triton_double_tile
    tensors, programs = [*problem.pointers.values(), *extras], problem.tiles(tile, tile)
    constants: dict[str, Any] = {"TILE": tile, "TILE_K": 16, "FLAGGED": flagged}
    return TritonLaunch(problem.gpu, matmul_double, tensors, _gemm(problem), constants, programs, 4)


def _integer(value: int, pack: int) -> Integer:
    """A known multiple of 16 bytes lets the compiler vectorize its loads."""
    return Integer(value, 64, pack if value % pack == 0 else 1)


def _strides(x: Matrices) -> tuple[Scalar, ...]:
    pack = 16 // x.dtype.itemsize
    plane = (Constant(1) if n == 1 else _integer(n, pack) for n in x.strides[-2:])
    return (*plane, *(_integer(n, pack) for n in x.batch_strides))


def _scale_strides(x: Matrices) -> tuple[Scalar, ...]:
    scales = x.packed("scales", x.dtype, FIELDS.value)
    return tuple(_integer(n, 1) for n in (*scales.strides[-2:], *scales.batch_strides))


def _gemm(problem: Problem) -> list[Scalar]:
    pack = 16 // problem.a.dtype.itemsize
    return [
        tuple(_integer(n, pack) for n in (problem.m, problem.n, problem.k)),
        problem.out.batch_sizes,
        *(_strides(x) for x in (problem.a, problem.b, problem.out)),
        tuple(_scale_strides(x) for x in (problem.a, problem.b)),
        _integer(problem.bias.column_stride, 4) if problem.bias else None,
    ]
