"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from typing import Any

from rafters.attention import reference
from rafters.attention.problem import Problem
from rafters.attention.triton import tiling
from rafters.core.backend import Backend, imported_on_use
from rafters.core.plan import Plan, TorchPlan


def _table(definition: Callable[..., Any]) -> tuple[Backend[Problem], ...]:
    def in_torch(problem: Problem) -> Plan:
        return TorchPlan(lambda *tensors: definition(*tensors, *problem.options))

    launcher: Callable[[Problem], Plan] = imported_on_use(
        "rafters.attention.triton.plans", definition.__name__
    )

    def in_triton(problem: Problem) -> Plan:
        return in_torch(problem) if problem.empty else launcher(problem)

    return Backend("triton.halo", in_triton, tiling.refusal), Backend("torch", in_torch)


FORWARD = _table(reference.forward)
BACKWARD = _table(reference.backward)
