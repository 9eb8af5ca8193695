"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from functools import partial

from rafters.core.backend import Backend, imported_on_use, kernel_row
from rafters.core.device import MAX_BLOCKS
from rafters.core.plan import Plan, TorchPlan
from rafters.selection.cuda import cluster, resident, stream, warp
from rafters.selection.problem import Order, Problem


def _too_many_rows(problem: Problem) -> str | None:
    if problem.rows > MAX_BLOCKS:
        return f"it takes up to {MAX_BLOCKS} rows, not {problem.rows}"
    return None


def _torch(problem: Problem) -> Plan:
    return TorchPlan(problem.definition)


_triton = imported_on_use("rafters.selection.triton.radix", "plan")
_kernel = partial(kernel_row, _torch)

TABLE = (
    _kernel("cuda.warp", warp.plan, _too_many_rows, warp.refusal, preferred=warp.is_fastest),
    _kernel(
        "cuda.resident",
        resident.plan,
        _too_many_rows,
        resident.refusal,
        preferred=resident.is_fastest,
    ),
    _kernel(
        "cuda.cluster", cluster.plan, _too_many_rows, cluster.refusal, preferred=cluster.is_fastest
    ),
    _kernel("cuda.stream", stream.plan, _too_many_rows, stream.refusal),
    # It sorts by comparing all pairs, which loses to PyTorch at any k that gets this far.
    _kernel("triton.radix", _triton, _too_many_rows, preferred=lambda p: p.order != Order.BY_SCORE),
    Backend("torch", _torch),
)
