"""Which kernel serves which input. "auto" takes the first row that serves it."""

from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row, too_many_rows
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.softmax.loss.cuda import launch
from rafters.softmax.loss.problem import Problem

_too_many_rows = too_many_rows(MAX_BLOCKS // MAX_CLUSTER)
_in_triton = imported_on_use("rafters.softmax.loss.triton.launch", "launches")

TABLE: tuple[Backend[Problem], ...] = (
    kernel_row("cuda.rows", launch.launches, _too_many_rows),
    kernel_row("triton.rows", _in_triton, _too_many_rows),
    TORCH,
)
