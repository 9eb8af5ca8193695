"""The `"torch"` backend, and the definition: a stable sort of each row."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from rafters.core.layout import without
from rafters.core.tracing import guard_or_false, is_readable_on_cpu
from rafters.selection import cpu
from rafters.selection.problem import INPUTS


def _ranking(x: Tensor, largest: bool) -> Tensor:
    """The columns, best first. A GPU's sort goes by bits, so NaN and zero first lose their sign."""
    levels = (x + 0.0).masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    return levels.argsort(dim=-1, descending=largest, stable=True)


def _winners(x: Tensor, k: int, largest: bool, by_score: bool = False) -> Tensor:
    """The columns of each row's k best: ascending, or best first."""
    x = x.detach()
    if is_readable_on_cpu(x) and 0 < 2 * k <= x.shape[-1]:  # the same, many times faster
        columns = cpu.winners(x.reshape(-1, x.shape[-1]), k, largest).view(*x.shape[:-1], k)
    else:
        columns = _ranking(x, largest).narrow(-1, 0, k)
    return columns if by_score else columns.sort().values


def topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        values, indices = topk(x[None], k, 0, largest, sorted)
        return values.squeeze(0), indices.squeeze(0)
    indices = _winners(x.movedim(dim, -1), k, largest, sorted).movedim(-1, dim)
    indices = indices.clone(memory_format=torch.contiguous_format)
    return x.gather(dim, indices), indices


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
    columns = torch.arange(width, device=scores.device)

    def clamped(bound: Tensor | None, otherwise: int) -> Tensor:
        own = columns.new_full((1,), otherwise) if bound is None else bound[..., None].long()
        return own.clamp(0, width)

    begin = clamped(starts, 0)
    origin = begin if relative else 0
    end = (clamped(ends, width) + (begin if lengths else 0)).clamp(max=width)
    if page_table is not None:
        reach = torch.sym_min(page_table.shape[-1] * page_size, width)
        end = (end - origin).clamp(max=reach) + origin
        if table_rows is not None:
            end = end.where(((table_rows >= 0) & (table_rows < page_table.shape[0]))[..., None], 0)

    # With each window moved to column 0, the -inf that follows it loses every tie.
    if starts is not None:
        scores = scores.gather(-1, (columns + begin).clamp(max=width - 1).expand(scores.shape))
    if starts is not None or ends is not None or page_table is not None:
        scores = scores.where(columns < end - begin, -inf)
    best = _winners(scores, torch.sym_min(k, width), largest=True) + begin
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
