"""Launches groups.cu."""

import struct
from math import gcd
from pathlib import Path

from rafters.core.backend import gpu
from rafters.core.compiler import Program, Setting
from rafters.core.device import WARP
from rafters.core.integers import ceil_div, next_power_of_two
from rafters.core.launch import CudaLaunch
from rafters.linalg.hadamard.problem import Problem
from rafters.linalg.hadamard.transform import Quantizer

_THREADS = 256
_MOST_FOR_A_WARP = 2048


def launch(problem: Problem, quantizer: Quantizer) -> CudaLaunch:
    size, target = quantizer.group_size, gpu(problem)
    run, groups = gcd(16 // problem.x.dtype.itemsize, size), problem.elements // size
    lanes = min(next_power_of_two(size // run), WARP) if size <= _MOST_FOR_A_WARP else _THREADS
    settings: dict[str, Setting] = {
        "Source": problem.x.dtype,
        "Code": quantizer.dtype,
        "POW2": quantizer.pow2_scale,
        "RUN": run,
        "LANES": lanes,
        "THREADS": _THREADS,
    }
    source = Path(__file__).with_suffix(".cu")
    program = Program(source, "hadamard_groups", target.arch, tuple(settings.items()))
    blocks = ceil_div(groups, _THREADS // lanes)
    return CudaLaunch(target, program, blocks, _THREADS, struct.pack("2Q", groups, size))
