"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from rafters.core.backend import TORCH, imported_on_use, kernel_row
from rafters.core.device import MAX_BLOCKS
from rafters.selection.cuda import cluster, resident, stream, warp
from rafters.selection.problem import Order, Problem


def _too_many_rows(problem: Problem) -> str | None:
    if problem.rows > MAX_BLOCKS:
        return f"it takes up to {MAX_BLOCKS} rows, not {problem.rows}"
    return None


_triton = imported_on_use("rafters.selection.triton.radix", "launches")

TABLE = (
    *(
        kernel_row(name, x.launches, _too_many_rows, x.refusal, preferred=x.is_preferred)
        for name, x in {
            "cuda.warp": warp,
            "cuda.resident": resident,
            "cuda.cluster": cluster,
        }.items()
    ),
    kernel_row("cuda.stream", stream.launches, _too_many_rows, stream.refusal),
    # It sorts by comparing all pairs, which loses to PyTorch at any k that gets this far.
    kernel_row(
        "triton.radix", _triton, _too_many_rows, preferred=lambda p: p.order != Order.BY_SCORE
    ),
    TORCH,
)
