"""What the large-window kernels serve, and where they beat the Triton kernels."""

from math import prod

from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90.backward.launch import readable
from rafters.attention.cuda.sm90.forward.launch import inputs_of
from rafters.attention.cuda.sm90.tiling import TILE_M, WIDTHS, tiling_of
from rafters.attention.problem import Problem
from rafters.core.backend import gpu, missing_feature
from rafters.core.device import Feature
from rafters.core.tensor_map import MAX_SIZE
from rafters.core.tuning import tuning

_LONGEST_AXIS = 2**30
_TOO_LARGE = "its offsets have 32 bits, which these tensors exceed"


def refusal(problem: Problem) -> str | None:
    if problem.operands["rpb"] or problem.operands["mask"]:
        return "large windows take no rpb and no key_mask"
    if problem["q"].dtype.itemsize != 2:
        return "large windows need float16 or bfloat16"
    if problem.dim not in [*WIDTHS["forward"]] or problem.value_dim != problem.dim:
        return "large windows need one head dim of 64 or 128 for query, key and value"
    if not all(problem[name].is_packed for name in inputs_of(problem)):
        return "large windows need rows that are dense, aligned multiples of 16 bytes"
    if _is_too_large(problem):
        return _TOO_LARGE
    return missing_feature(problem, Feature.WGMMA, Feature.TMA)


def backward_refusal(problem: Problem) -> str | None:
    """Beyond `refusal`. Only broadcast or heads-first queries can fit where these do not."""
    problem, _ = readable(problem)
    return None if all(geometry.fits_a_map(problem, x) for x in ("grad", "out")) else _TOO_LARGE


def _is_too_large(problem: Problem) -> bool:
    return (
        not all(geometry.fits_a_map(problem, name) for name in inputs_of(problem))
        or any(
            n > _LONGEST_AXIS for n in (problem.extra_keys, *(w.length for w in problem.windows))
        )
        or prod(problem["q"].shape[:-1]) > MAX_SIZE
    )


def is_preferred(problem: Problem) -> bool:
    """Triton's smaller tiles suit tiny grids, and calls that would leave most SMs idle."""
    work_tiles = geometry.work_tiles(problem, tiling_of(problem))
    is_filled = 2 * prod(problem["q"].shape[:-1]) > work_tiles * TILE_M
    least = tuning(problem.gpu, "sm90_attention").min_keys_at_dim_64 * (problem.dim == 64)
    is_wide: bool = prod(window.size for window in problem.windows) >= least
    return is_filled and is_wide and 4 * work_tiles >= gpu(problem).sm_count
