"""Launches warp.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.plan import ChainPlan
from rafters.selection.cuda.plan import single_launch, width_refusal
from rafters.selection.problem import Problem

_ITEMS = (1, 2, 4, 6, 8, 12, 16)  # a lane compares all pairs of its scores
_WARPS = 8


def refusal(problem: Problem) -> str | None:
    return width_refusal(problem, WARP * _ITEMS[-1])


def is_fastest(problem: Problem) -> bool:
    """It takes a step for each winner."""
    return problem.winners <= 64


def plan(problem: Problem, warps: int = _WARPS) -> ChainPlan:
    items = next(n for n in _ITEMS if problem.width <= WARP * n)
    return single_launch(
        problem,
        "warp",
        {"ITEMS": items, "WARPS": warps},
        blocks=ceil_div(problem.rows, warps),
        threads=WARP * warps,
    )
