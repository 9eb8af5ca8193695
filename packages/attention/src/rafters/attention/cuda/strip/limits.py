"""What the strip kernels serve, and where they beat the others."""

from math import prod

from rafters.attention.cuda.strip import arguments
from rafters.attention.cuda.strip.layout import fits, grouped_queries, record_bytes
from rafters.attention.cuda.strip.variants import KERNELS, variant_of
from rafters.attention.problem import Problem
from rafters.core.backend import gpu
from rafters.core.tuning import tuning

_DIMS = (32, 64, 128)
_MOST_TOKENS = 2**30
_LONGEST_WINDOW = 256


def refusal(problem: Problem) -> str | None:
    """A forward is served only if its backward would be."""
    if problem.operands["mask"] or problem.operands["extra_k"]:
        return "it takes no key_mask and no additional keys"
    if problem.dim not in _DIMS or problem.value_dim != problem.dim:
        return "it needs one head dim of 32, 64 or 128 for query, key and value"
    if prod(grouped_queries(problem)) > _MOST_TOKENS or _spans_too_far(problem):
        return "its offsets have 32 bits, which these tensors exceed"
    is_short = max(window.size for window in problem.windows) <= _LONGEST_WINDOW
    if not (is_short and all(fits(problem, variant_of(problem, kernel)) for kernel in KERNELS)):
        return "the halo of this window is too large for it"
    return None


def _spans_too_far(problem: Problem) -> bool:
    spans = [prod(problem["q"].shape) * problem["q"].dtype.itemsize // 16]  # of a result
    for name, x in problem.operands.items():
        if x and name != "rpb" and (name != "grad" or x.is_packed):
            steps = arguments.steps_in_units(name, x)
            spans.append(sum((size - 1) * step for size, step in zip(x.shape, steps, strict=True)))
    return any(span >= 2**32 for span in spans)


def is_preferred(problem: Problem, yields_sooner: bool) -> bool:
    """While shared memory holds a few warps' boxes: twice as many if it `yields_sooner`."""
    tuned = tuning(problem.gpu, "strip_attention")
    variant = variant_of(problem, "forward")
    box_bytes = prod(variant.inner_box) * record_bytes(problem, variant)
    is_roomy = (tuned.min_boxes << yields_sooner) * box_bytes <= gpu(problem).shared_bytes_per_block
    return is_roomy and all(problem[name].is_packed for name in "qkv")
