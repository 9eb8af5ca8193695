"""What the strip kernels serve."""

from math import prod

from rafters.attention.cuda import packing
from rafters.attention.cuda.strip import arguments, wide_values
from rafters.attention.cuda.strip.layout import fits, grouped_queries
from rafters.attention.cuda.strip.orientation import oriented
from rafters.attention.cuda.strip.variants import KERNELS, has_wide_values
from rafters.attention.problem import Problem

_MOST_TOKENS = 2**30
_LONGEST_WINDOW = 256


def refusal(problem: Problem) -> str | None:
    """A forward is served only if its backward would be."""
    if reason := packing.dim_refusal(problem, problem.dim):
        return reason
    if prod(grouped_queries(problem)) > _MOST_TOKENS or _spans_too_far(problem):
        return "its offsets have 32 bits, which these tensors exceed"
    is_short = max(window.size for window in problem.windows) <= _LONGEST_WINDOW
    if is_short and has_wide_values(problem):
        return wide_values.refusal(problem)
    if not (is_short and all(fits(*oriented(problem, kernel)[:2]) for kernel in KERNELS)):
        return "the halo of this window is too large for it"
    return None


def _spans_too_far(problem: Problem) -> bool:
    # The first is that of any result.
    widest = max(problem.dim, problem.value_dim) * problem["q"].dtype.itemsize
    spans = [prod(problem["q"].shape[:-1]) * widest // packing.access_bytes(problem)]
    for name, x in problem.operands.items():
        if x and name != "rpb" and (name != "grad" or packing.is_packed(problem, x)):
            steps = arguments.steps_in_units(problem, name, x)
            spans.append(sum((size - 1) * step for size, step in zip(x.shape, steps, strict=True)))
    return any(span >= 2**32 for span in spans)
