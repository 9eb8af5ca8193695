"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rafters.attention import reference
from rafters.attention.cuda import limits as strip_limits
from rafters.attention.cuda import plans as strip
from rafters.attention.hopper import limits as hopper_limits
from rafters.attention.hopper import plans as hopper
from rafters.attention.problem import Problem
from rafters.attention.triton import tiling
from rafters.core.backend import Backend, imported_on_use, kernel_row, refusal
from rafters.core.plan import Plan, TorchPlan

_Launcher = Callable[[Problem], Plan]


def _table(
    definition: Callable[..., Any], in_strips: _Launcher, on_hopper: _Launcher | None
) -> tuple[Backend[Problem], ...]:
    def in_torch(problem: Problem) -> Plan:
        return TorchPlan(lambda *tensors: definition(*tensors, *problem.options))

    row = partial(kernel_row, in_torch)
    in_triton: _Launcher = imported_on_use("rafters.attention.triton.plans", definition.__name__)
    triton = row("triton.halo", in_triton, tiling.refusal)
    # Its backward is Triton's, and "auto" reports it by that name.
    wgmma = row(
        "cuda.wgmma",
        on_hopper or in_triton,
        hopper_limits.refusal,
        partial(refusal, triton),
        preferred=hopper_limits.is_preferred,
    )
    return (
        row("cuda.strip", in_strips, strip_limits.refusal, preferred=strip_limits.is_preferred),
        *((wgmma, triton) if on_hopper else (triton, wgmma)),
        Backend("torch", in_torch),
    )


FORWARD = _table(reference.forward, strip.forward, hopper.forward)
BACKWARD = _table(reference.backward, strip.backward, None)
