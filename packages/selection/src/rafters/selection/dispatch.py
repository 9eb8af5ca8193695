"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

import importlib
from collections.abc import Callable

from rafters.core.backend import Backend
from rafters.core.device import MAX_BLOCKS
from rafters.core.plan import Plan, TorchPlan
from rafters.selection.cuda import cluster, resident, stream, warp
from rafters.selection.problem import Order, Problem


def _kernel(
    name: str,
    plan: Callable[[Problem], Plan],
    refusal: Callable[[Problem], str | None] = lambda _: None,
    preferred: Callable[[Problem], bool] = lambda _: True,
) -> Backend[Problem]:
    """A row of the table. Its launcher never sees an empty problem."""

    def any_refusal(problem: Problem) -> str | None:
        if problem.empty:
            return None
        if problem.rows > MAX_BLOCKS:
            return f"it takes up to {MAX_BLOCKS} rows, not {problem.rows}"
        return refusal(problem)

    return Backend(
        name,
        lambda problem: _torch(problem) if problem.empty else plan(problem),
        any_refusal,
        lambda problem: problem.empty or preferred(problem),
    )


def _torch(problem: Problem) -> Plan:
    return TorchPlan(problem.definition)


def _triton(problem: Problem) -> Plan:
    """Imports Triton only when it is chosen."""
    plan: Plan = importlib.import_module("rafters.selection.triton.radix").plan(problem)
    return plan


TABLE = (
    _kernel("cuda.warp", warp.plan, warp.refusal, warp.is_fastest),
    _kernel("cuda.resident", resident.plan, resident.refusal, resident.is_fastest),
    _kernel("cuda.cluster", cluster.plan, cluster.refusal, cluster.is_fastest),
    _kernel("cuda.stream", stream.plan, stream.refusal),
    # It sorts by comparing all pairs, which loses to PyTorch at any k that gets this far.
    _kernel("triton.radix", _triton, preferred=lambda problem: problem.order != Order.BY_SCORE),
    Backend("torch", _torch),
)
