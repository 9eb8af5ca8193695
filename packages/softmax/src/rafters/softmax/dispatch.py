"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable

from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row, too_many_rows
from rafters.core.device import MAX_BLOCKS, MAX_CLUSTER
from rafters.softmax.cuda import block, box, cluster, columns, grid, online, three_pass, tile, warp
from rafters.softmax.problem import Problem
from rafters.softmax.triton.launch import fused_refusal

_too_many_rows = too_many_rows(MAX_BLOCKS // MAX_CLUSTER)


def _triton(name: str, refusal: Callable[[Problem], str | None]) -> Backend[Problem]:
    launches = imported_on_use(f"rafters.softmax.triton.{name}", "launches")
    return kernel_row(f"triton.{name}", launches, refusal)


_BOTH_WAYS = (
    *(
        kernel_row(name, x.launches, _too_many_rows, x.refusal, preferred=x.is_preferred)
        for name, x in {"cuda.tile": tile, "cuda.box": box}.items()
    ),
    kernel_row("cuda.columns", columns.launches, preferred=columns.is_preferred),
    kernel_row("cuda.warp", warp.launches, warp.refusal, preferred=warp.is_preferred),
    *(
        kernel_row(name, x.launches, _too_many_rows, x.refusal, preferred=x.is_preferred)
        for name, x in {"cuda.block": block, "cuda.cluster": cluster, "cuda.grid": grid}.items()
    ),
    kernel_row("cuda.online", online.launches, _too_many_rows),
    _triton("fused", fused_refusal),
    _triton("online", _too_many_rows),
)
_FOR_STUDY = (
    _triton("three_pass", _too_many_rows),
    *(
        kernel_row(f"cuda.three_pass_{name}", variant.launches, _too_many_rows, variant.refusal)
        for name, variant in three_pass.VARIANTS.items()
    ),
)

FORWARD = (*_BOTH_WAYS, *_FOR_STUDY, TORCH)
BACKWARD = (*_BOTH_WAYS, TORCH)
