"""Argument checks. Each error names the argument, its value and what would work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.core.checks import check_device, check_tensor, checked_axis, checked_flag, checked_int
from rafters.core.integers import ceil_div
from rafters.core.out import check_out
from rafters.core.plan_cache import Options
from rafters.selection.problem import INT32_LIMIT, batch_shape, width_of


def check_topk(x: Tensor, k: Any, dim: Any, largest: Any, sorted: Any) -> Options:
    check_tensor("x", x)
    k, dim = checked_int("k", k), checked_axis("dim", dim, x.ndim)
    if not 0 <= k <= width_of(x, dim):
        raise ValueError(f"k={k} is out of range for axis {dim} of x; use 0 to {width_of(x, dim)}")
    return k, dim, checked_flag("largest", largest), checked_flag("sorted", sorted)


def check_indices(
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    k: Any,
    dim: Any,
    sort_indices: Any,
    page_size: Any,
    relative: bool,
) -> Options:
    check_tensor("scores", scores)
    dim = checked_axis("dim", dim, scores.ndim)
    k, page_size = checked_count("k", k, 0), checked_count("page_size", page_size, 1)
    width, rows = width_of(scores, dim), batch_shape(scores, dim)
    if width >= INT32_LIMIT:
        raise ValueError(
            f"scores has {width} columns, and int32 indices serve fewer than 2^31; use topk"
        )
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            check_bound(name, bound, rows, scores)
    if page_table is not None:
        check_tensor("page_table", page_table, (torch.int32,))
        pages = ceil_div(width, page_size)
        if page_table.ndim == 0 or page_table.shape[-1] < pages:
            raise ValueError(
                f"page_table has shape {tuple(page_table.shape)}, and its last axis must list "
                f"{pages} pages of page_size={page_size} to cover {width} columns"
            )
        _check_per_row("page_table, without its last axis,", page_table.shape[:-1], rows)
        check_device("page_table", page_table, "the scores", scores)
    return k, dim, checked_flag("sort_indices", sort_indices), page_size, relative


def check_indices_out(*arguments: Any) -> Options:
    scores, out = arguments[0], arguments[4]
    k, dim, *rest = check_indices(*arguments[:4], *arguments[5:])
    check_out(out, (*batch_shape(scores, dim), k), torch.int32, scores.device)
    return k, dim, *rest


def check_bound(name: str, bound: Tensor, rows: Sequence[int], scores: Tensor) -> None:
    check_tensor(name, bound, (torch.int32, torch.int64))
    _check_per_row(name, bound.shape, rows)
    check_device(name, bound, "the scores", scores)


def checked_count(name: str, value: Any, least: int) -> int:
    count = checked_int(name, value)
    if not least <= count < INT32_LIMIT:
        raise ValueError(f"{name}={count} is out of range; use {least} to 2^31 - 1")
    return count


def _check_per_row(name: str, shape: Sequence[int], rows: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(rows), strict=False)
    if len(shape) > len(rows) or any(own != size and own != 1 for own, size in pairs):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, and must broadcast to {tuple(rows)}, "
            "the shape of the scores without their axis of columns"
        )
