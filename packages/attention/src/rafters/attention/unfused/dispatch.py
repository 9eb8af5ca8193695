"""Which kernel serves which input. The four operators' tables differ only in their plans."""

from collections.abc import Callable
from typing import Any

from rafters.attention.unfused.problem import Problem
from rafters.attention.unfused.triton import tiling
from rafters.core.backend import Backend, imported_on_use, kernel_row
from rafters.core.plan import Plan, TorchPlan


def table(definition: Callable[..., Any]) -> tuple[Backend[Problem], ...]:
    """For a function of `reference`."""

    def in_torch(problem: Problem) -> Plan:
        return TorchPlan(lambda *tensors: definition(*tensors, *problem.options))

    in_triton = imported_on_use("rafters.attention.unfused.triton.plans", definition.__name__)
    return kernel_row(in_torch, "triton.slots", in_triton, tiling.refusal), Backend(
        "torch", in_torch
    )
