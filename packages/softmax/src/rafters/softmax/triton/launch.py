"""Tile sizes and launches of the Triton kernels. Importing this does not import Triton."""

from typing import Any

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.triton_launch import Double, Scalar, TritonLaunch
from rafters.softmax.problem import Problem
from rafters.softmax.reference import needs_fp64

_MAX_TILE = 32768  # elements of all inputs: what a block's registers hold
_MIN_TILE = 1024
_STREAMING_TILE = 8192


def fused_refusal(problem: Problem) -> str | None:
    widest = _MAX_TILE // len(problem.inputs)
    if problem.width > widest:
        return f"its tile holds rows of up to {widest}, not {problem.width}"
    return None


def fused_launches(problem: Problem, kernel: Any) -> list[TritonLaunch]:
    """Narrow rows share a tile."""
    columns = next_power_of_two(problem.width)
    return _launches(problem, kernel, max(_MIN_TILE // columns, 1), columns, per_warp=512)


def streaming_launches(problem: Problem, kernel: Any) -> list[TritonLaunch]:
    columns = clamp(next_power_of_two(problem.width), _MIN_TILE, _STREAMING_TILE)
    return _launches(problem, kernel, 1, columns, per_warp=256)


def _launches(
    problem: Problem, kernel: Any, rows: int, columns: int, per_warp: int
) -> list[TritonLaunch]:
    """A launch of a kernel whose arguments are those that common.py describes."""
    tensors, pack, scale = problem.tensors, problem.pack, problem.remaining_scale
    unit_strides = all(x.column_stride == 1 for x in tensors)
    scalars: list[Scalar] = [
        problem.rows,
        problem.width,
        problem.output.batch_sizes,
        *(x.strides[::-1] for x in tensors),
        Double(scale) if needs_fp64(scale) else scale,
    ]
    constants = {
        "ROWS": rows,
        "COLUMNS": columns,
        "PACK": pack if problem.has_whole_packs else int(unit_strides),
        "LOG": problem.log,
        "SIGN": problem.sign,
        "FP64_SCALE": needs_fp64(scale),
    }
    programs, warps = ceil_div(problem.rows, rows), clamp(rows * columns // per_warp, 1, 32)
    return [TritonLaunch(problem.gpu, kernel, tensors, scalars, constants, programs, warps)]
