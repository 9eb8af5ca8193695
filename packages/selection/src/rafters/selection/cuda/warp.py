"""Launches warp.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.launch import CudaLaunch
from rafters.core.tuning import tuning
from rafters.selection.cuda.launch import launch, width_refusal
from rafters.selection.problem import Order, Problem

_ITEMS = (1, 2, 4, 6, 8, 12, 16)  # a lane compares all pairs of its scores
_WARPS = 4


def refusal(problem: Problem) -> str | None:
    return width_refusal(problem, WARP * _ITEMS[-1])


def is_preferred(problem: Problem) -> bool:
    """It takes a step for each winner."""
    tuned = tuning(problem.gpu, "topk")
    most: int = tuned.warp_max_k if problem.order == Order.ANY else tuned.warp_max_ordered_k
    return problem.winners <= most


def launches(problem: Problem) -> list[CudaLaunch]:
    items = next(n for n in _ITEMS if problem.width <= WARP * n)
    settings, blocks = {"ITEMS": items, "WARPS": _WARPS}, ceil_div(problem.rows, _WARPS)
    return [launch(problem, "warp", {**settings}, blocks=blocks, threads=WARP * _WARPS)]
