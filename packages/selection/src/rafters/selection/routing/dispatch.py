"""Which kernel serves which input. "auto" takes the first row that serves it."""

from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row, too_many_rows
from rafters.core.device import MAX_BLOCKS
from rafters.core.integers import next_power_of_two
from rafters.selection.routing.cuda import launch
from rafters.selection.routing.problem import Problem

_TRITON_EXPERTS = 2**14
_too_many_rows = too_many_rows(MAX_BLOCKS)


def _triton_refusal(problem: Problem) -> str | None:
    groups = problem.options.groups
    if next_power_of_two(groups) * next_power_of_two(problem.experts // groups) > _TRITON_EXPERTS:
        return f"it takes up to {_TRITON_EXPERTS} experts, with groups padded to powers of two"
    return None


_triton = imported_on_use("rafters.selection.routing.triton.kernel", "launches")

TABLE: tuple[Backend[Problem], ...] = (
    kernel_row("cuda.warp", launch.launches, launch.refusal, _too_many_rows),
    kernel_row("triton.tile", _triton, _triton_refusal, _too_many_rows),
    TORCH,
)
