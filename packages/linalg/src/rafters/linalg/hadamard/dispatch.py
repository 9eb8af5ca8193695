"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rafters.core.backend import TORCH, Backend, imported_on_use, kernel_row
from rafters.linalg.hadamard.cuda import launch, wgmma
from rafters.linalg.hadamard.problem import Problem


def _extreme_scale(problem: Problem) -> str | None:
    if problem.transform.extreme:
        scale = problem.transform.scale
        return f"it takes a scale of 0, or of magnitude 2^-80 to 2^80, not {scale}"
    return None


def _cuda(
    name: str, split: Callable[[Problem], Any], *refusals: Any, **preferred: Any
) -> Backend[Problem]:
    return kernel_row(
        name,
        lambda problem: launch.launches(split(problem)),
        _extreme_scale,
        *refusals,
        lambda problem: launch.refusal(split(problem)),
        **preferred,
    )


_triton = partial(imported_on_use, "rafters.linalg.hadamard.triton.launch")

TABLE = (
    kernel_row("cuda.wgmma", wgmma.launches, _extreme_scale, wgmma.refusal),
    _cuda(
        "cuda.cluster",
        launch.in_clusters,
        launch.cluster_refusal,
        preferred=launch.cluster_is_preferred,
    ),
    _cuda("cuda.tile", launch.in_tiles),
    _cuda("cuda.passes", launch.in_passes),
    kernel_row("triton.tile", _triton("in_tiles"), _extreme_scale, _triton("tile_refusal")),
    kernel_row("triton.passes", _triton("in_passes"), _extreme_scale, _triton("passes_refusal")),
    TORCH,
)
