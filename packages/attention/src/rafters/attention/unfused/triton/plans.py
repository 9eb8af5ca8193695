"""Which kernels each of the four operators runs."""

from collections.abc import Sequence
from math import inf, prod

import torch

from rafters.attention.triton.launcher import Launcher
from rafters.attention.unfused import problem as names
from rafters.attention.unfused.problem import Problem
from rafters.attention.unfused.triton import tiling
from rafters.attention.unfused.triton.kernels import unfused_gather, unfused_scores, unfused_spread
from rafters.attention.unfused.triton.shared_gradients import unfused_dmore, unfused_drpb
from rafters.core.integers import ceil_div
from rafters.core.plan import Buffer, ChainPlan


class _Launcher(Launcher):
    """Each method adds the launches for some results, and returns their names."""

    problem: Problem

    def scores(self, spare: float, rpb: str | None) -> list[str]:
        problem = self.problem
        self._allocate_result("scores", (*problem["k"].shape[:-1], problem.slots))
        tiles, scalars = tiling.choose(problem, "scores"), {"spare": spare}
        self.launch_per_tile(unfused_scores, tiles, problem.heads, scalars, out="scores", rpb=rpb)
        return ["scores"]

    def gather(self) -> list[str]:
        problem = self.problem
        self._allocate_result("gathered", problem["k"].shape)
        tiles = tiling.choose(problem, "gather")
        self.launch_per_tile(unfused_gather, tiles, problem.heads, out="gathered")
        return ["gathered"]

    def spread(self) -> list[str]:
        problem = self.problem
        self._allocate_result("dk", problem["k"].shape)
        tiles = tiling.choose(problem, "spread")
        self.launch_per_tile(unfused_spread, tiles, problem.heads, out="dk")
        if not problem.operands["more_k"]:
            return ["dk"]
        self._allocate_result("dmore", problem["more_k"].shape)
        tiles = tiling.choose(problem, "dmore")
        self.add_additional_gradients(unfused_dmore, tiles, {"out": "dmore"})
        return ["dk", "dmore"]

    def allocate_parts(self, name: str, total: str, parts: int) -> None:
        batches, *rest = self.problem["more_k"].shape
        self.allocate(name, (parts * batches, *rest), torch.float32, heads_first=True)

    def _allocate_result(self, name: str, shape: Sequence[int]) -> None:
        """Kernels see it heads last, in this shape, and the caller heads first."""
        (batches, *grid, heads, width), dtype = shape, self.problem["k"].dtype
        self.allocate(name, shape, dtype, heads_first=True)
        self.buffers[name] = Buffer((batches, heads, *grid, width), dtype, self.problem.device)


def qk(problem: Problem) -> ChainPlan:
    launcher = _Launcher(problem)
    return launcher.plan(names.QK_INPUTS, launcher.scores(-inf, "rpb"))


def av(problem: Problem) -> ChainPlan:
    launcher = _Launcher(problem)
    return launcher.plan(names.AV_INPUTS, launcher.gather())


def qk_backward(problem: Problem) -> ChainPlan:
    launcher = _Launcher(problem)
    results = launcher.gather() + launcher.spread()
    if problem.needs_drpb:
        tiles = tiling.choose(problem, "drpb")
        slices = ceil_div(prod(problem["rpb"].shape[1:]), tiles.other[0])
        results += launcher.add_bias_gradient(unfused_drpb, tiles, slices)
    return launcher.plan(names.QK_BACKWARD_INPUTS, results)


def av_backward(problem: Problem) -> ChainPlan:
    launcher = _Launcher(problem)
    return launcher.plan(names.AV_BACKWARD_INPUTS, launcher.scores(0.0, None) + launcher.spread())
