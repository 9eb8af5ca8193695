"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from rafters.core.backend import TORCH, imported_on_use, kernel_row, too_many_rows
from rafters.core.device import MAX_BLOCKS
from rafters.core.tuning import tuning
from rafters.selection.cuda import cluster, network, radix, resident, stream, warp
from rafters.selection.problem import Order, Problem

_too_many_rows = too_many_rows(MAX_BLOCKS)


def _cuda_refusal(problem: Problem) -> str | None:
    if not problem.scores.dtype.is_floating_point:
        return f"it takes floats, not {problem.scores.dtype}"
    return _too_many_rows(problem)


def _triton_beats_sorting(problem: Problem) -> bool:
    """The "torch" backend sorts whole rows. Triton gives each one SM, and compares all pairs."""
    tuned = tuning(problem.gpu, "topk")
    if problem.order == Order.BY_SCORE and problem.k > tuned.triton_max_sorted_k:
        return False
    return bool(problem.rows >= tuned.triton_min_rows or problem.width <= tuned.triton_max_width)


_triton = imported_on_use("rafters.selection.triton.radix", "launches")

TABLE = (
    *(
        kernel_row(name, x.launches, _cuda_refusal, x.refusal, preferred=x.is_preferred)
        for name, x in {
            "cuda.network": network,
            "cuda.warp": warp,
            "cuda.resident": resident,
            "cuda.cluster": cluster,
            "cuda.stream": stream,
        }.items()
    ),
    kernel_row("cuda.radix", radix.launches, _cuda_refusal, radix.refusal),
    kernel_row("triton.radix", _triton, _too_many_rows, preferred=_triton_beats_sorting),
    TORCH,
)
