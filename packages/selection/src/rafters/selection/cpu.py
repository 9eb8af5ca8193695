"""The definition's winners without its sort of whole rows, for the CPU.

`torch.topk` finds the right values, but settles ties as it likes. They are settled again here.
That branches on the data, so a GPU or a tracer sorts instead.
"""

import torch
from torch import Tensor


def winners(x: Tensor, k: int, largest: bool) -> Tensor:
    """The columns of the k best in each row of a matrix, best first. k is at least 1."""
    rows, width = x.shape
    # With some to spare, all columns that tie with the k-th are mostly among these, in 16 bits too.
    values, columns = x.topk(min(k + k // 8 + 16, width), largest=largest)
    threshold = values[:, k - 1 : k]
    if _equal(values[:, -1:], threshold).any():
        tied_rows, tied_columns = _equal(x, threshold).nonzero().T.contiguous()
        row_starts = torch.searchsorted(tied_rows, torch.arange(rows, device=x.device))
        is_tied = _equal(values, threshold)
        first_ties = tied_columns[row_starts[:, None] + is_tied.cumsum(1) - 1]
        columns = first_ties.where(is_tied, columns)
    if (repeats := _equal(values[:, 1:], values[:, :-1])).any():
        distinct_before = torch.nn.functional.pad(~repeats, (1, 0)).cumsum(1)
        columns = (distinct_before * width + columns).sort().values % width
    return columns[:, :k]


def _equal(x: Tensor, other: Tensor) -> Tensor:
    """NaN equals NaN."""
    return (x == other) | (x.isnan() & other.isnan()) if other.isnan().any() else x == other
