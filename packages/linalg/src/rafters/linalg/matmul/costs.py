"""Which of cuBLAS and our kernels is faster."""

from rafters.linalg.matmul.problem import Problem


def cublas_is_fastest(problem: Problem) -> bool:
    if problem.is_float32 and problem.torch_rounds:
        return False
    return not problem.is_float32 or min(problem.rows, problem.columns) < 640


def wgmma_beats_double(problem: Problem) -> bool:
    return problem.dtype.itemsize == 2 or problem.tiles(32, 32) > 200
