"""Launches three_pass.cu."""

from dataclasses import dataclass

from rafters.core.compiler import missing_headers
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.plan import KernelPlan
from rafters.softmax.cuda.plan import arguments, dense_views, gpu, program
from rafters.softmax.problem import Problem

_TREE, _SHUFFLE, _WARP_PER_ROW, _CUB = range(4)


@dataclass(frozen=True)
class Variant:
    reduction: int
    vector: bool = False
    """Use 16-byte accesses where every row is aligned to them."""
    libraries: tuple[str, ...] = ()

    def refusal(self, problem: Problem) -> str | None:
        return missing_headers(self.libraries)

    def plan(self, problem: Problem) -> KernelPlan:
        aligned = problem.width % problem.pack == 0 and all(dense_views(problem, problem.pack))
        pack = problem.pack if self.vector and aligned else 1
        if self.reduction == _WARP_PER_ROW:
            threads = 128
            blocks = ceil_div(problem.rows.count * WARP, threads)
        else:
            threads = 256 if problem.width <= 4096 else 1024
            blocks = problem.rows.count
        kernel = program(
            problem, "three_pass", pack, self.libraries, REDUCTION=self.reduction, THREADS=threads
        )
        launch = CudaLaunch(gpu(problem), kernel, blocks, threads, arguments(problem))
        return KernelPlan([launch], problem.result)


VARIANTS = {
    "tree": Variant(_TREE),
    "shuffle": Variant(_SHUFFLE),
    "vector": Variant(_SHUFFLE, vector=True),
    "warp": Variant(_WARP_PER_ROW),
    "cub": Variant(_CUB, libraries=("cudart", "cccl")),
}
