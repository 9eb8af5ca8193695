"""Which kernel serves which input. "auto" takes the first row that serves it and is preferred."""

from functools import partial

from rafters.attention import choice
from rafters.attention.cuda.sm90 import limits as sm90_limits
from rafters.attention.cuda.sm90.backward import launch as sm90_backward
from rafters.attention.cuda.sm90.forward import launch as sm90_forward
from rafters.attention.cuda.strip import launch as strip
from rafters.attention.cuda.strip import limits as strip_limits
from rafters.attention.triton import tiling
from rafters.core.backend import TORCH, imported_on_use, kernel_row

_in_triton = partial(imported_on_use, "rafters.attention.triton.launch")
_strip = partial(kernel_row, "cuda.strip", preferred=choice.prefers_strip)
_wgmma = partial(kernel_row, "cuda.wgmma", preferred=choice.prefers_wgmma)

FORWARD = (
    _strip(strip.forward, strip_limits.refusal),
    _wgmma(sm90_forward.forward, sm90_limits.refusal),
    kernel_row("triton.halo", _in_triton("forward"), tiling.refusal),
    TORCH,
)
BACKWARD = (
    _strip(strip.backward, strip_limits.refusal),
    _wgmma(sm90_backward.backward, sm90_limits.refusal),
    kernel_row("triton.halo", _in_triton("backward"), tiling.refusal),
    TORCH,
)
