"""What the launchers share: the Python side of matrices.cuh."""

import struct
from collections.abc import Iterable
from pathlib import Path

import torch

from rafters.core.backend import gpu
from rafters.core.compiler import Program, Setting
from rafters.linalg.matmul.problem import Matrices, Problem

NO_RUNS, ALONG_LINES, ACROSS_LINES = range(3)


def program(problem: Problem, name: str, **settings: Setting) -> Program:
    """The kernel `matmul_<name>` of `<name>.cu`."""
    source = Path(__file__).with_name(f"{name}.cu")
    all_settings = (("AXES", len(problem.batch_sizes)), *settings.items())
    return Program(source, f"matmul_{name}", gpu(problem).arch, all_settings)


def runs(x: Matrices) -> int:
    if x.dtype != torch.float32:
        return NO_RUNS
    if x.has_aligned_lines and x.length > 1:
        return ALONG_LINES
    return ACROSS_LINES if x.transposed().has_aligned_lines else NO_RUNS


def product(problem: Problem) -> tuple[int, ...]:
    """The fields of a `Product`."""
    sizes = (problem.rows, problem.columns, problem.depth, *problem.batch_sizes)
    return (*sizes, *problem.a.strides, *problem.b.strides, *problem.out.strides)


def packed(fields: Iterable[int]) -> bytes:
    return b"".join(struct.pack("q", field) for field in fields)
