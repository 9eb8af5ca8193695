"""The `"torch"` backend, and the definition: a stable sort of each row."""

from typing import Any

import torch
from torch import Tensor

from rafters.core.layout import without
from rafters.selection.problem import INPUTS


def _ranking(x: Tensor, dim: int, largest: bool = True) -> Tensor:
    """The indices, best first. A GPU's sort goes by bits, so NaN and zero first lose their sign."""
    levels = (x.detach() + 0.0).masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    return levels.argsort(dim=dim, descending=largest, stable=True)


def topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        values, indices = topk(x[None], k, 0, largest, sorted)
        return values.squeeze(0), indices.squeeze(0)
    indices = _ranking(x, dim, largest).narrow(dim, 0, k)
    indices = indices if sorted else indices.sort(dim).values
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
    ranking = _ranking(torch.atleast_1d(scores).movedim(dim, -1), -1).int()
    *rows, width = ranking.shape

    def clamped(bound: Tensor | None, otherwise: int) -> Tensor | int:
        return otherwise if bound is None else bound[..., None].long().clamp(0, width)

    begin = clamped(starts, 0)
    origin = begin if relative else 0
    end = clamped(ends, width) + (begin if lengths else 0)
    outside = (ranking < begin) | (ranking >= end)
    if page_table is not None:
        outside = outside | (ranking >= origin + min(page_table.shape[-1] * page_size, width))
        if table_rows is not None:
            outside = outside | ((table_rows < 0) | (table_rows >= len(page_table)))[..., None]
    inside_first = outside.byte().argsort(stable=True)[..., :k]
    best = ranking.masked_fill(outside, width).gather(-1, inside_first).sort().values.long()
    spare = best == width
    best = (best - origin).masked_fill(spare, 0)
    if page_table is not None and page_table.numel():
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
