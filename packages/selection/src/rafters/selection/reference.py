"""The `"torch"` backend, and the definition: a stable sort of each row."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from rafters.core.layout import without
from rafters.core.tracing import guard_or_false, is_readable_on_cpu, is_traced
from rafters.selection import ties
from rafters.selection.problem import INPUTS


def _ranking(x: Tensor, largest: bool) -> Tensor:
    """The columns, best first. A GPU's sort goes by bits, so NaN and zero first lose their sign."""
    levels = (x + 0.0).masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    return levels.argsort(dim=-1, descending=largest, stable=True)


def winners(x: Tensor, k: int, largest: bool, by_score: bool = False) -> Tensor:
    """The columns of each row's k best: ascending, or best first."""
    x = x.detach()
    is_faster = is_readable_on_cpu(x) and 2 * k <= x.shape[-1]
    if (is_faster or is_traced(x)) and not guard_or_false(x.shape[-1] == 0):
        columns = ties.winners(x, k, largest)
    else:
        columns = _ranking(x, largest).narrow(-1, 0, k)
    return columns if by_score else columns.sort().values


def topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        values, indices = topk(x[None], k, 0, largest, sorted)
        return values.squeeze(0), indices.squeeze(0)
    indices = winners(x.movedim(dim, -1), k, largest, sorted).movedim(-1, dim)
    indices = indices.clone(memory_format=torch.contiguous_format)
    return x.gather(dim, indices), indices


def _windows(scores: Tensor, begin: Tensor | None, length: Tensor) -> Tensor:
    """Each moved to column 0. The -inf that follows a window then loses every tie with it."""
    width, is_readable = scores.shape[-1], is_readable_on_cpu(scores) and length.numel() > 0
    longest = max(int(length.max()), 0) if is_readable else width
    columns = torch.arange(longest, device=scores.device)
    if begin is None:
        scores = scores[..., :longest]
    else:
        moved = (columns + begin).clamp(max=width - 1)
        scores = scores.gather(-1, moved.expand(*scores.shape[:-1], longest))
    is_even = is_readable and int(length.min()) == longest
    return scores if is_even else scores.where(columns < length, -inf)


def topk_indices(
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    table_rows: Tensor | None,
    offsets: Tensor | None,
    k: int,
    dim: int,
    sort_indices: bool,
    page_size: int,
    relative: bool,
    lengths: bool,
) -> Tensor:
    """Its columns always ascend."""
    scores = torch.atleast_1d(scores).movedim(dim, -1)
    *rows, width = scores.shape

    def clamped(bound: Tensor | None, otherwise: int) -> Tensor:
        if bound is None:
            return scores.new_full((1,), otherwise, dtype=torch.int64)
        return bound[..., None].long().clamp(0, width)

    begin = clamped(starts, 0)
    origin = begin if relative else 0
    end = (clamped(ends, width) + (begin if lengths else 0)).clamp(max=width)
    if page_table is not None:
        reach = torch.sym_min(page_table.shape[-1] * page_size, width)
        end = (end - origin).clamp(max=reach) + origin
        if table_rows is not None:
            end = end.where(((table_rows >= 0) & (table_rows < page_table.shape[0]))[..., None], 0)

    if starts is not None or ends is not None or page_table is not None:
        scores = _windows(scores, None if starts is None else begin, end - begin)
    if is_traced(scores):  # in ONNX, k cannot follow the width
        scores = torch.nn.functional.pad(scores, (0, k), value=-inf)
    best = winners(scores, k if is_traced(scores) else min(k, scores.shape[-1]), True) + begin
    spare = best >= end
    best = (best - origin).masked_fill(spare, 0)
    if page_table is not None and not guard_or_false(page_table.numel() == 0):
        if table_rows is None:
            pages = page_table.expand(*rows, page_table.shape[-1]).gather(-1, best // page_size)
        else:
            pages = page_table[table_rows[..., None].masked_fill(spare, 0), best // page_size]
        best = pages * page_size + best % page_size
    if offsets is not None:
        best = best + offsets[..., None]
    best = best.masked_fill(spare, -1).int()
    return torch.nn.functional.pad(best, (0, k - best.shape[-1]), value=-1).contiguous()


def topk_indices_out(*arguments: Any) -> None:
    """`out` follows `topk_indices`' tensors."""
    arguments[len(INPUTS)].copy_(topk_indices(*without(arguments, len(INPUTS))))
