"""Tile sizes and launches of the Triton kernels. Importing this does not import Triton."""

import ctypes
from typing import Any

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.plan import KernelPlan
from rafters.core.triton_launch import Pointer, Scalar, TritonLaunch
from rafters.softmax.problem import Problem

_MAX_TILE = 32768  # elements of all inputs: what a block's registers hold
_MIN_TILE = 1024
_STREAMING_TILE = 8192


def fused_refusal(problem: Problem) -> str | None:
    widest = _MAX_TILE // len(problem.inputs)
    if problem.width > widest:
        return f"its tile holds rows of up to {widest}, not {problem.width}"
    return None


def fused_plan(problem: Problem, kernel: Any) -> KernelPlan:
    """Narrow rows share a tile."""
    columns = next_power_of_two(problem.width)
    return _plan(problem, kernel, max(_MIN_TILE // columns, 1), columns, per_warp=512)


def streaming_plan(problem: Problem, kernel: Any) -> KernelPlan:
    columns = clamp(next_power_of_two(problem.width), _MIN_TILE, _STREAMING_TILE)
    return _plan(problem, kernel, 1, columns, per_warp=256)


def _plan(problem: Problem, kernel: Any, rows: int, columns: int, per_warp: int) -> KernelPlan:
    """A launch of a kernel whose arguments are those that common.py describes."""
    views, pack = problem.rows.views, problem.pack
    unit_strides = all(view.column_stride == 1 for view in views)
    aligned = problem.width % pack == 0 and all(v.aligns_with(problem.output, pack) for v in views)
    scale = problem.remaining_scale
    scalars: list[Scalar] = [
        problem.rows.count,
        problem.width,
        problem.rows.batch_sizes,
        *((view.column_stride, *view.batch_strides) for view in views),
        ctypes.c_double(scale) if problem.extreme else scale,
    ]
    launch = TritonLaunch(
        problem.gpu,
        kernel,
        programs=ceil_div(problem.rows.count, rows),
        warps=clamp(rows * columns // per_warp, 1, 32),
        pointers=[Pointer(view.dtype, view.misalignment == 0) for view in views],
        scalars=scalars,
        constants={
            "ROWS": rows,
            "COLUMNS": columns,
            "PACK": pack if aligned else int(unit_strides),
            "LOG": problem.log,
            "SIGN": problem.sign,
            "EXTREME": problem.extreme,
        },
    )
    return KernelPlan([launch], problem.result)
