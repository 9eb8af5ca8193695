"""The launch that adds up the partial sums of a gradient that all queries share."""

from math import prod
from pathlib import Path

from rafters.attention.problem import Problem
from rafters.core.arguments import i32, i64
from rafters.core.backend import gpu
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.layout import TensorSpec

_THREADS = 128


def add_parts(problem: Problem, parts: TensorSpec, name: str) -> CudaLaunch:
    """Along the first axis of `parts`, into the output of that name."""
    gradient = problem.outputs[name]
    return CudaLaunch(
        gpu(problem),
        Path(__file__).with_suffix(".cu"),
        "attention_add_parts",
        {"T": gradient.dtype},
        {"parts": parts, "gradient": gradient},
        i64(size=prod(gradient.shape)) + i32(parts=parts.shape[0]),
        ceil_div(prod(gradient.shape), _THREADS),
        _THREADS,
    )
