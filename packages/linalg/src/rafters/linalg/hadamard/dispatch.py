"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rafters.core.backend import Backend, imported_on_use, kernel_row
from rafters.core.plan import Plan, TorchPlan
from rafters.linalg.hadamard.cuda import plans
from rafters.linalg.hadamard.problem import Problem


def _torch(problem: Problem) -> Plan:
    return TorchPlan(problem.definition)


_kernel = partial(kernel_row, _torch)


def _extreme_scale(problem: Problem) -> str | None:
    if problem.transform.extreme:
        scale = problem.transform.scale
        return f"it takes a scale of 0, or of magnitude 2^-80 to 2^80, not {scale}"
    return None


def _cuda(
    name: str, split: Callable[[Problem], Any], *refusals: Any, **preferred: Any
) -> Backend[Problem]:
    return _kernel(
        name,
        lambda problem: plans.plan(split(problem)),
        _extreme_scale,
        *refusals,
        lambda problem: plans.refusal(split(problem)),
        **preferred,
    )


_triton = partial(imported_on_use, "rafters.linalg.hadamard.triton.plans")

TABLE = (
    _cuda(
        "cuda.cluster", plans.in_clusters, plans.cluster_refusal, preferred=plans.cluster_is_fastest
    ),
    _cuda("cuda.tile", plans.in_tiles),
    _cuda("cuda.passes", plans.in_passes),
    _kernel("triton.tile", _triton("in_tiles"), _extreme_scale, _triton("tile_refusal")),
    _kernel("triton.passes", _triton("in_passes"), _extreme_scale, _triton("passes_refusal")),
    Backend("torch", _torch),
)
