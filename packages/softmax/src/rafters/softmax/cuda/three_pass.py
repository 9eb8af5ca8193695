"""Launches three_pass.cu."""

from dataclasses import dataclass
from typing import Any

from rafters.core.compiler import Setting, missing_headers
from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.softmax.cuda.launch import Slice, launch
from rafters.softmax.problem import Problem

_TREE, _SHUFFLE, _WARP_PER_ROW, _CUB = range(4)


@dataclass(frozen=True)
class Variant:
    reduction: int
    vector: bool = False  # use 16-byte accesses where every row is aligned to them
    libraries: tuple[str, ...] = ()

    def refusal(self, problem: Problem) -> str | None:
        return missing_headers(self.libraries)

    def launches(self, problem: Problem) -> list[CudaLaunch]:
        pack = problem.pack if self.vector and problem.has_whole_packs else 1
        if self.reduction == _WARP_PER_ROW:
            threads = 128
            blocks = ceil_div(problem.rows * WARP, threads)
        else:
            threads = 256 if problem.width <= 4096 else 1024
            blocks = problem.rows
        settings: dict[str, Setting] = {"REDUCTION": self.reduction, "THREADS": threads}
        options: dict[str, Any] = {
            "blocks": blocks,
            "threads": threads,
            "libraries": self.libraries,
        }
        return [launch(problem, "three_pass", Slice(pack, 1), settings, pdl=False, **options)]


VARIANTS = {
    "tree": Variant(_TREE),
    "shuffle": Variant(_SHUFFLE),
    "vector": Variant(_SHUFFLE, vector=True),
    "warp": Variant(_WARP_PER_ROW),
    "cub": Variant(_CUB, libraries=("cudart", "cccl")),
}
