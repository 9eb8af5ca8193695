"""Launches groups.cu."""

from math import gcd, prod
from pathlib import Path

from rafters.core.arguments import u64
from rafters.core.backend import gpu
from rafters.core.compiler import Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec
from rafters.linalg.hadamard.passes import Pass
from rafters.linalg.hadamard.problem import Problem
from rafters.linalg.hadamard.transform import Quantizer

_THREADS = 256
_MOST_FOR_A_WARP = 2048


def following(last: Pass) -> list[CudaLaunch]:
    """The quantisation, if the call has one that its last pass leaves undone."""
    quantizer = last.problem.quantizer
    return (
        [_launch(last.problem, quantizer, last.target)] if quantizer and not last.quantizer else []
    )


def _launch(problem: Problem, quantizer: Quantizer, source: TensorSpec) -> CudaLaunch:
    size = quantizer.group_size
    pack, groups = gcd(16 // problem.x.dtype.itemsize, size), prod(source.shape) // size
    lanes = min(next_power_of_two(size // pack), WARP) if size <= _MOST_FOR_A_WARP else _THREADS
    settings: dict[str, Setting] = {
        "Source": problem.x.dtype,
        "Code": quantizer.dtype,
        "POW2": quantizer.pow2_scale,
        "PACK": pack,
        "LANES": lanes,
        "THREADS": _THREADS,
    }
    pointers = {"source": source, **{x.name: x for x in problem.results}}
    kernel = Path(__file__).with_suffix(".cu"), "hadamard_groups", settings, pointers
    blocks, arguments = ceil_div(groups, _THREADS // lanes), u64(groups=groups, group_size=size)
    return CudaLaunch(gpu(problem), *kernel, arguments, blocks, _THREADS, pdl=False)
