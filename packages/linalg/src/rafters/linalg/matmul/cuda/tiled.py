"""Launches tiled.cu."""

from rafters.core.backend import gpu
from rafters.core.launch import CudaLaunch
from rafters.core.plan import ChainPlan, Step
from rafters.linalg.matmul.cuda.launches import packed, product, program
from rafters.linalg.matmul.problem import Problem

_TILE, _THREADS = 64, 256


def plan(problem: Problem) -> ChainPlan:
    kernel = program(problem, "tiled", Element=problem.dtype)
    blocks = problem.tiles(_TILE, _TILE)
    launch = CudaLaunch(gpu(problem), kernel, blocks, _THREADS, packed(product(problem)))
    return problem.chain([Step(launch, ("a", "b", "out"))])
