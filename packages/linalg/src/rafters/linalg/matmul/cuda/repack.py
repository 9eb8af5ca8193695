"""Launches repack.cu."""

from rafters.core.backend import gpu
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.core.plan import Step
from rafters.linalg.matmul.cuda.launches import packed, program, runs
from rafters.linalg.matmul.problem import Matrices, Problem

_THREADS, _STRIP, _WARP_BYTES = 128, 32, 128


def repacked(problem: Problem, x: Matrices) -> tuple[Matrices, Step]:
    """A copy of an operand with aligned lines, and the step that writes it."""
    size = x.dtype.itemsize
    alignment = 128 if x.length * size >= 2048 else 32  # a box's row is then one line of L2
    copy = x.packed(f"packed_{x.name}", x.dtype, round_up(x.length, alignment // size))
    strips = ceil_div(x.lines, _STRIP)
    blocks_in_strip = ceil_div(x.length * size, _THREADS // WARP * _WARP_BYTES)
    sizes = (x.lines, x.length, copy.line_stride, strips, blocks_in_strip)
    launch = CudaLaunch(
        gpu(problem),
        program(problem, "repack", Element=x.dtype, RUNS=runs(x), THREADS=_THREADS),
        x.count * strips * blocks_in_strip,
        _THREADS,
        packed((*sizes, *x.batch_sizes, *x.strides)),
        overlap=True,
    )
    return copy, Step(launch, (x.name, copy.name))
