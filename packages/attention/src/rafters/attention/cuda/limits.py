"""What the strip kernels serve, and where they beat the others."""

from math import prod

from rafters.attention.cuda import arguments
from rafters.attention.cuda.layout import largest_box, layout_of, least_staged, record_bytes
from rafters.attention.cuda.variants import KERNELS, Kernel, panel_octets, variant_of
from rafters.attention.hopper import limits as large_windows
from rafters.attention.problem import Problem
from rafters.core.backend import gpu

_DIMS = (32, 64, 128)
_MOST_OCTETS = 32  # a bit for each, in one word
_MOST_TOKENS = 2**30
_LONGEST_WINDOW = 256
_ONE_TILE = (1, 1, 1)


def refusal(problem: Problem) -> str | None:
    """A forward is served only if its backward would be."""
    if problem.operands["mask"] or problem.operands["more_k"]:
        return "it takes no key_mask and no additional keys"
    if problem.dim not in _DIMS or problem.value_dim != problem.dim:
        return "it needs one head dim of 32, 64 or 128 for query, key and value"
    if prod(arguments.statistics_shape(problem)[:-1]) > _MOST_TOKENS or _spans_too_far(problem):
        return "its offsets have 32 bits, which these tensors exceed"
    is_short = max(window.size for window in problem.windows) <= _LONGEST_WINDOW
    if not (is_short and all(_fits(problem, kernel) for kernel in KERNELS)):
        return "the halo of this window is too large for it"
    return None


def _spans_too_far(problem: Problem) -> bool:
    spans = [prod(problem["q"].shape) * problem["q"].dtype.itemsize // 16]  # of a result
    for name, x in problem.operands.items():
        if x and name != "rpb" and (name != "grad" or x.is_packed):
            steps = arguments.steps_in_units(name, x)
            spans.append(sum((size - 1) * step for size, step in zip(x.shape, steps, strict=True)))
    return max(spans) >= 2**32


def _fits(problem: Problem, kernel: Kernel) -> bool:
    variant = variant_of(problem, kernel)
    layout = layout_of(problem, variant, _ONE_TILE, least_staged(problem, variant, _ONE_TILE))
    octets = panel_octets(problem, largest_box(problem, variant))
    return octets <= _MOST_OCTETS and layout.end <= gpu(problem).shared_bytes_per_block


def is_preferred(problem: Problem) -> bool:
    """The same for a forward and its backward, which then round their logits alike."""
    box_bytes = prod(variant_of(problem, "forward").inner_box) * record_bytes(problem)
    yields_sooner = len(problem.windows) != 2 and large_windows.refusal(problem) is None
    is_roomy = (6 if yields_sooner else 3) * box_bytes <= gpu(problem).shared_bytes_per_block
    is_packed = all(problem[name].is_packed for name in "qkv")
    return gpu(problem).is_hopper and is_roomy and is_packed
