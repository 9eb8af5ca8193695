"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from functools import partial

from rafters.core.backend import Backend, imported_on_use, kernel_row
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.core.plan import Plan, TorchPlan
from rafters.softmax import reference
from rafters.softmax.cuda import block, cluster, columns, grid, online, three_pass, warp
from rafters.softmax.problem import Problem
from rafters.softmax.triton import tiles

Planner = Callable[[Problem], Plan]


def _torch(problem: Problem) -> Plan:
    function = partial(
        reference.backward if problem.backward else reference.forward,
        dim=problem.dim,
        scale=problem.scale,
        dtype=problem.output.dtype,
        log=problem.log,
    )
    return TorchPlan(function)


def _triton(name: str) -> Planner:
    return imported_on_use(f"rafters.softmax.triton.{name}", "plan")


def _block_per_row(problem: Problem) -> str | None:
    if problem.rows.count > MAX_BLOCKS // MAX_CLUSTER:
        return f"it takes up to {MAX_BLOCKS // MAX_CLUSTER} rows, not {problem.rows.count}"
    return None


_kernel = partial(kernel_row, _torch)

_BOTH_WAYS = (
    _kernel("cuda.columns", columns.plan, preferred=columns.is_fastest),
    _kernel("cuda.warp", warp.plan, warp.refusal, preferred=warp.is_fastest),
    _kernel("cuda.block", block.plan, _block_per_row, block.refusal, preferred=block.is_fastest),
    _kernel(
        "cuda.cluster", cluster.plan, _block_per_row, cluster.refusal, preferred=cluster.is_fastest
    ),
    _kernel("cuda.grid", grid.plan, _block_per_row, grid.refusal, preferred=grid.is_fastest),
    _kernel("cuda.online", online.plan, _block_per_row),
    _kernel("triton.fused", _triton("fused"), tiles.fused_refusal),
    _kernel("triton.online", _triton("online"), _block_per_row),
)
_FOR_STUDY = (
    _kernel("triton.three_pass", _triton("three_pass"), _block_per_row),
    *(
        _kernel(f"cuda.three_pass_{name}", variant.plan, _block_per_row, variant.refusal)
        for name, variant in three_pass.VARIANTS.items()
    ),
)
_TORCH = Backend("torch", _torch)

FORWARD = (*_BOTH_WAYS, *_FOR_STUDY, _TORCH)
BACKWARD = (*_BOTH_WAYS, _TORCH)
