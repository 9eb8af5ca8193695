"""What the large-window kernel serves, and where it beats the Triton kernel."""

from math import prod

from rafters.attention.cuda.sm90 import arguments
from rafters.attention.cuda.sm90.tiling import TILE_M, WIDTHS, tiling_of
from rafters.attention.problem import Problem
from rafters.core.backend import gpu, missing_feature
from rafters.core.device import Feature
from rafters.core.tensor_map import MAX_SIZE, MAX_STRIDE_BYTES
from rafters.core.tuning import tuning

_LONGEST_AXIS = 2**30


def refusal(problem: Problem) -> str | None:
    if problem.operands["rpb"] or problem.operands["mask"]:
        return "large windows take no rpb and no key_mask"
    if problem["q"].dtype.itemsize != 2:
        return "large windows need float16 or bfloat16"
    if problem.dim not in [*WIDTHS] or problem.value_dim != problem.dim:
        return "large windows need one head dim of 64 or 128 for query, key and value"
    if not all(problem[name].is_packed for name in arguments.inputs_of(problem)):
        return "large windows need rows that are dense, aligned multiples of 16 bytes"
    if _is_too_large(problem):
        return "its offsets have 32 bits, which these tensors exceed"
    return missing_feature(problem, Feature.WGMMA, Feature.TMA)


def _is_too_large(problem: Problem) -> bool:
    maps = [arguments.tensor_map(problem, name, ()) for name in arguments.inputs_of(problem)]
    return (
        any(size > MAX_SIZE for x in maps for size in x.sizes)
        or any(stride > MAX_STRIDE_BYTES // 2 for x in maps for stride in x.strides)
        or any(
            n > _LONGEST_AXIS for n in (problem.extra_keys, *(w.length for w in problem.windows))
        )
        or prod(problem["q"].shape[:-1]) > MAX_SIZE
    )


def is_preferred(problem: Problem) -> bool:
    """Triton's smaller tiles suit tiny grids, and calls that would leave most SMs idle."""
    work_tiles = arguments.work_tiles(problem, tiling_of(problem))
    is_filled = 2 * prod(problem["q"].shape[:-1]) > work_tiles * TILE_M
    least = tuning(problem.gpu, "sm90_attention").min_keys_at_dim_64 * (problem.dim == 64)
    is_wide: bool = prod(window.size for window in problem.windows) >= least
    return is_filled and is_wide and 4 * work_tiles >= gpu(problem).sm_count
