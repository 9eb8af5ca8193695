"""Which kernels each of the four operators runs."""

from math import inf, prod

from rafters.attention.triton.launch import bias_gradient, extra_gradients, per_tile
from rafters.attention.unfused.problem import Problem
from rafters.attention.unfused.triton import tiling
from rafters.attention.unfused.triton.kernels import unfused_gather, unfused_scores, unfused_spread
from rafters.attention.unfused.triton.shared_gradients import unfused_dextra, unfused_drpb
from rafters.core.integers import ceil_div
from rafters.core.triton_launch import TritonLaunch


def qk(problem: Problem, spare: float = -inf) -> list[TritonLaunch]:
    tiles = tiling.choose(problem, "scores")
    return [per_tile(problem, unfused_scores, tiles, problem.heads, spare=spare)]


def av(problem: Problem) -> list[TritonLaunch]:
    return [per_tile(problem, unfused_gather, tiling.choose(problem, "gather"), problem.heads)]


def qk_backward(problem: Problem) -> list[TritonLaunch]:
    launches = av(problem) + _key_gradients(problem)
    if "drpb" in problem.outputs:
        tiles = tiling.choose(problem, "drpb")
        slices = ceil_div(prod(problem["rpb"].shape[1:]), tiles.other[0])
        launches += bias_gradient(problem, unfused_drpb, tiles, slices)
    return launches


def av_backward(problem: Problem) -> list[TritonLaunch]:
    return qk(problem, 0.0) + _key_gradients(problem)


def _key_gradients(problem: Problem) -> list[TritonLaunch]:
    tiles, dk = tiling.choose(problem, "spread"), problem.outputs["dk"]
    extra_tiles = tiling.choose(problem, "dextra")
    extra = extra_gradients(problem, unfused_dextra, extra_tiles, out="dextra_k")
    return [per_tile(problem, unfused_spread, tiles, problem.heads, out=dk), *extra]
