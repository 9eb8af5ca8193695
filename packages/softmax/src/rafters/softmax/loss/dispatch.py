"""Which kernel serves which input. "auto" takes the first row that serves it."""

from rafters.core.backend import TORCH, imported_on_use, kernel_row
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.softmax.loss.cuda import launch
from rafters.softmax.loss.problem import Problem


def _too_many_rows(problem: Problem) -> str | None:
    most = MAX_BLOCKS // MAX_CLUSTER
    return f"it takes up to {most} rows, not {problem.rows}" if problem.rows > most else None


_in_triton = imported_on_use("rafters.softmax.loss.triton.launch", "launches")

TABLE = (
    kernel_row("cuda.rows", launch.launches, _too_many_rows),
    kernel_row("triton.rows", _in_triton, _too_many_rows),
    TORCH,
)
