"""Which kernel serves which input. "auto" takes the first row that serves it.

Kernels round differently, so the choice must not depend on the batch: a token would then too.
"""

from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row, too_many_rows
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.selection.sampling.cuda import launch
from rafters.selection.sampling.problem import Problem

_TRITON_WIDTH = 2**22  # so that a row's masses sum to less than 2^63
_too_many_rows = too_many_rows(MAX_BLOCKS // MAX_CLUSTER)


def _triton_refusal(problem: Problem) -> str | None:
    if problem.width > _TRITON_WIDTH:
        return f"it takes up to {_TRITON_WIDTH} columns, not {problem.width}"
    return None


_triton = imported_on_use("rafters.selection.sampling.triton.kernel", "launches")

TABLE: tuple[Backend[Problem], ...] = (
    kernel_row("cuda.groups", launch.launches, launch.refusal, _too_many_rows),
    kernel_row("triton.bisection", _triton, _triton_refusal, _too_many_rows),
    TORCH,
)
