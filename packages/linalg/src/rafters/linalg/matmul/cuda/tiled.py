"""Launches tiled.cu."""

from rafters.core.launch import CudaLaunch
from rafters.linalg.matmul.cuda.launch import gemm, launch
from rafters.linalg.matmul.problem import Problem

_TILE, _THREADS = 64, 256


def launches(problem: Problem) -> list[CudaLaunch]:
    grid = {"blocks": problem.tiles(_TILE, _TILE), "threads": _THREADS, "pdl": False}
    settings = {"Element": problem.dtype, "Result": problem.out.dtype}
    return [launch(problem, "tiled", settings, problem.pointers, gemm(problem), **grid)]
