"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from typing import Any

from rafters.attention import reference
from rafters.attention.cuda import limits, plans
from rafters.attention.problem import Problem
from rafters.attention.triton import tiling
from rafters.core.backend import Backend, imported_on_use, kernel_row
from rafters.core.plan import Plan, TorchPlan


def _table(
    definition: Callable[..., Any], in_cuda: Callable[[Problem], Plan]
) -> tuple[Backend[Problem], ...]:
    def in_torch(problem: Problem) -> Plan:
        return TorchPlan(lambda *tensors: definition(*tensors, *problem.options))

    in_triton: Callable[[Problem], Plan] = imported_on_use(
        "rafters.attention.triton.plans", definition.__name__
    )

    return (
        kernel_row(in_torch, "cuda.strip", in_cuda, limits.refusal, preferred=limits.is_preferred),
        kernel_row(in_torch, "triton.halo", in_triton, tiling.refusal),
        Backend("torch", in_torch),
    )


FORWARD = _table(reference.forward, plans.forward)
BACKWARD = _table(reference.backward, plans.backward)
