"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

import importlib
from collections.abc import Callable
from typing import Any

from rafters.attention import reference
from rafters.attention.problem import Problem
from rafters.attention.triton import tiling
from rafters.core.backend import Backend
from rafters.core.plan import Plan, TorchPlan


def _table(definition: Callable[..., Any]) -> tuple[Backend[Problem], ...]:
    def in_torch(problem: Problem) -> Plan:
        return TorchPlan(lambda *tensors: definition(*tensors, *problem.options))

    def in_triton(problem: Problem) -> Plan:
        """Imports Triton only when it is chosen."""
        if problem.empty:
            return in_torch(problem)
        plans = importlib.import_module("rafters.attention.triton.plans")
        plan: Plan = getattr(plans, definition.__name__)(problem)
        return plan

    return Backend("triton.halo", in_triton, tiling.refusal), Backend("torch", in_torch)


FORWARD = _table(reference.forward)
BACKWARD = _table(reference.backward)
