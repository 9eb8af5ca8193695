"""Launches repack.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div, round_up
from rafters.core.launch import CudaLaunch
from rafters.linalg.matmul.cuda.launch import launch, layout_of, strides
from rafters.linalg.matmul.problem import Matrices, Problem

_THREADS, _STRIP, _WARP_BYTES = 128, 32, 128


def repacked(problem: Problem, x: Matrices) -> tuple[Matrices, CudaLaunch]:
    """A copy of an operand with aligned rows, and the launch that writes it."""
    size = x.dtype.itemsize
    alignment = 128 if x.columns * size >= 2048 else 32  # a box's row is then one line of L2
    padded = x.packed(f"packed_{x.name}", x.dtype, round_up(x.columns, alignment // size))
    strips = ceil_div(x.rows, _STRIP)
    blocks_in_strip = ceil_div(x.columns * size, _THREADS // WARP * _WARP_BYTES)
    sizes = {"rows": x.rows, "k": x.columns, "padded_k": padded.columns, "strips": strips}
    sizes["blocks_in_strip"] = blocks_in_strip
    return padded.with_columns(x.columns), launch(
        problem,
        "repack",
        {"Element": x.dtype, "LAYOUT": layout_of(x), "THREADS": _THREADS},
        {"source": x, "target": padded},
        {**sizes, "batch": x.batch_sizes, "strides": strides(x)},
        blocks=x.count * strips * blocks_in_strip,
        threads=_THREADS,
    )
