"""What the large-window kernels serve."""

from math import prod

from rafters.attention.cuda import packing
from rafters.attention.cuda.sm90 import geometry
from rafters.attention.cuda.sm90.forward.launch import inputs_of
from rafters.attention.problem import Problem
from rafters.core.backend import missing_feature
from rafters.core.device import Feature
from rafters.core.layout import span
from rafters.core.tensor_map import MAX_SIZE

_LONGEST_AXIS = 2**30


def refusal(problem: Problem) -> str | None:
    if problem["q"].dtype.itemsize != 2:
        return "large windows need float16 or bfloat16"
    if reason := packing.dim_refusal(problem, problem.dim, problem.value_dim):
        return reason
    if not packing.are_packed(problem, *inputs_of(problem)):
        size = packing.access_bytes(problem)
        return f"large windows need rows that are dense, and aligned to {size} bytes"
    if _is_too_large(problem):
        return "its offsets have 32 bits, which these tensors exceed"
    return missing_feature(problem, Feature.WGMMA, Feature.TMA)


def _is_too_large(problem: Problem) -> bool:
    mask = problem.operands["mask"]
    return (
        not all(geometry.fits_a_map(problem, name) for name in inputs_of(problem))
        or any(
            n > _LONGEST_AXIS for n in (problem.extra_keys, *(w.length for w in problem.windows))
        )
        or geometry.bias_table(problem)["last"] > MAX_SIZE
        or (mask is not None and span(mask.shape[1:], mask.strides[1:]) > MAX_SIZE)
        or prod(problem["q"].shape[:-1]) > MAX_SIZE
    )
