"""The definition's winners from `torch.topk`, which finds the right values but settles ties as it
likes. On a CPU that is many times faster than a sort, and ONNX has no stable sort."""

import torch
from torch import Tensor

from rafters.core.tracing import is_readable_on_cpu


def winners(x: Tensor, k: int, largest: bool) -> Tensor:
    """The columns of each row's k best, best first. The rows are not empty."""
    width = x.shape[-1]
    # With some to spare, all columns that tie with the k-th are mostly among these, in 16 bits too.
    count = min(k + k // 8 + 16, width) if is_readable_on_cpu(x) else torch.sym_max(k, 1)
    values, columns = x.topk(count, largest=largest)
    places = torch.arange(count, device=x.device)
    threshold = values.index_select(-1, places.new_full((1,), k - 1).clamp(min=0))

    is_tied = _equal(values, threshold)
    if _may_have_any(is_tied & (places == count - 1)):
        ties = torch.arange(width, device=x.device).where(_equal(x, threshold), width)
        first_ties = ties.topk(count, largest=False).values
        tie = (is_tied.long().cumsum(-1) - 1).clamp(min=0)
        columns = first_ties.gather(-1, tie).where(is_tied, columns)

    is_new = ~_equal(values, values.index_select(-1, (places - 1).clamp(min=0))) | (places == 0)
    if _may_have_any(~is_new):  # equal values go by column
        columns = columns.gather(-1, (is_new.long().cumsum(-1) * width + columns).argsort())
    return columns.index_select(-1, torch.arange(k, device=x.device))


def _equal(x: Tensor, other: Tensor) -> Tensor:
    """NaN equals NaN."""
    is_nan = other != other
    return (x == other) | ((x != x) & is_nan) if _may_have_any(is_nan) else x == other


def _may_have_any(flags: Tensor) -> bool:
    return not is_readable_on_cpu(flags) or bool(flags.any())
