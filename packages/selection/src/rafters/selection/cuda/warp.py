"""Launches warp.cu."""

from rafters.core.device import WARP
from rafters.core.integers import ceil_div
from rafters.core.plan import ChainPlan
from rafters.selection.cuda.plan import single_launch, width_refusal
from rafters.selection.problem import Order, Problem

_ITEMS = (1, 2, 4, 6, 8, 12, 16)  # a lane compares all pairs of its scores
_WARPS = 4


def refusal(problem: Problem) -> str | None:
    return width_refusal(problem, WARP * _ITEMS[-1])


def is_fastest(problem: Problem) -> bool:
    """It takes a step for each winner."""
    return problem.winners <= (32 if problem.order == Order.ANY else 128)


def plan(problem: Problem) -> ChainPlan:
    items = next(n for n in _ITEMS if problem.width <= WARP * n)
    return single_launch(
        problem,
        "warp",
        {"ITEMS": items, "WARPS": _WARPS},
        blocks=ceil_div(problem.rows, _WARPS),
        threads=WARP * _WARPS,
    )
