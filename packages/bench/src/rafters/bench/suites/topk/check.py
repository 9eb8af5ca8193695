"""Judges each row of a selection by itself, with no tolerance. The scores hold no NaN."""

import torch
from torch import Tensor


def masked(scores: Tensor, ends: Tensor) -> Tensor:
    """`[..., width]` scores, with -inf from each row's end on."""
    columns = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(columns >= ends[..., None], -torch.inf)


def right_rows(scores: Tensor, ends: Tensor, indices: Tensor, best: Tensor, ties: bool) -> Tensor:
    """Whether a row's indices are distinct, inside its window, and hold the `best` values.

    `best` descends, and is -inf in the slots that a short window leaves to -1. If `ties`, scores
    equal to the last winner must also have won from the left.
    """
    indices = indices.long().sort().values
    is_used = indices != -1
    right = is_used.sum(-1) == ends.clamp(max=indices.shape[-1])
    right &= ((indices >= -1) & (indices < ends[..., None])).all(-1)
    right &= ((indices.diff() > 0) | ~is_used[..., 1:]).all(-1)
    chosen = scores.gather(-1, indices.clamp(0, scores.shape[-1] - 1))
    chosen = chosen.masked_fill(~is_used, -torch.inf)
    right &= (chosen.sort(descending=True).values == best).all(-1)
    if ties:
        is_tied = is_used & (chosen == best[..., -1:])
        last = indices.masked_fill(~is_tied, -1).amax(-1, keepdim=True)
        columns = torch.arange(scores.shape[-1], device=scores.device)
        tied = (scores == best[..., -1:]) & (columns <= last)
        right &= tied.sum(-1, dtype=torch.int32) == is_tied.sum(-1)
    return right
