"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from functools import partial

from rafters.attention.cuda.sm90 import launch as sm90
from rafters.attention.cuda.sm90 import limits as sm90_limits
from rafters.attention.cuda.strip import launch as strip
from rafters.attention.cuda.strip import limits as strip_limits
from rafters.attention.problem import Problem
from rafters.attention.triton import tiling
from rafters.core.backend import TORCH, imported_on_use, kernel_row, refusal


def _prefers_strip(problem: Problem) -> bool:
    """The same for a forward and its backward, which then round their logits alike."""
    yields_sooner = len(problem.windows) != 2 and sm90_limits.refusal(problem) is None
    return strip_limits.is_preferred(problem, yields_sooner)


_in_triton = partial(imported_on_use, "rafters.attention.triton.launch")
_strip = partial(kernel_row, "cuda.strip", preferred=_prefers_strip)
_wgmma = partial(kernel_row, "cuda.wgmma", preferred=sm90_limits.is_preferred)
_TRITON_BACKWARD = kernel_row("triton.halo", _in_triton("backward"), tiling.refusal)
_WGMMA_REFUSALS = sm90_limits.refusal, partial(refusal, _TRITON_BACKWARD)

FORWARD = (
    _strip(strip.forward, strip_limits.refusal),
    _wgmma(sm90.forward, *_WGMMA_REFUSALS),
    kernel_row("triton.halo", _in_triton("forward"), tiling.refusal),
    TORCH,
)
BACKWARD = (
    _strip(strip.backward, strip_limits.refusal),
    _TRITON_BACKWARD,
    _wgmma(_in_triton("backward"), *_WGMMA_REFUSALS),  # "auto" reports it by Triton's name
    TORCH,
)
