"""Argument checks. Each error names the argument, its value and what would work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rafters.core.checks import (
    FLOAT_DTYPES,
    check_device,
    check_tensor,
    checked_axis,
    checked_flag,
    checked_int,
    is_outside,
)
from rafters.core.integers import ceil_div
from rafters.core.layout import without
from rafters.core.out import check_out
from rafters.core.plan_cache import Options
from rafters.core.tracing import guard_or_false, is_jit_tracing
from rafters.selection.problem import INPUTS, INT32_LIMIT, PER_ROW, batch_shape, width_of

INDEX_DTYPES = (torch.int32, torch.int64)
_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_topk(x: Tensor, k: Any, dim: Any, largest: Any, sorted: Any) -> Options:
    check_tensor("x", x, FLOAT_DTYPES + _INTEGER_DTYPES)
    k, dim = checked_int("k", k), checked_axis("dim", dim, x.ndim)
    if is_outside(k, 0, width_of(x, dim)):
        raise ValueError(f"k={k} is out of range for axis {dim} of x; use 0 to {width_of(x, dim)}")
    return k, dim, checked_flag("largest", largest), checked_flag("sorted", sorted)


def check_indices(
    scores: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    page_table: Tensor | None,
    table_rows: Tensor | None,
    offsets: Tensor | None,
    k: Any,
    dim: Any,
    sort_indices: Any,
    page_size: Any,
    relative: Any,
    lengths: bool,
) -> Options:
    check_tensor("scores", scores)
    dim = checked_axis("dim", dim, scores.ndim)
    k, page_size = checked_count("k", k, 0), checked_count("page_size", page_size, 1)
    width, rows = width_of(scores, dim), batch_shape(scores, dim)
    if guard_or_false(width >= INT32_LIMIT):
        raise ValueError(
            f"scores has {width} columns, and int32 indices serve fewer than 2^31; use topk"
        )
    for name, x in zip(PER_ROW, (starts, ends, table_rows, offsets), strict=True):
        if x is not None:
            check_per_row(name, x, rows, scores)
    if page_table is not None:
        check_page_table("page_table", page_table, scores, is_indexed=table_rows is not None)
        pages = ceil_div(width, page_size)
        if ends is None and guard_or_false(page_table.shape[-1] < pages):
            raise ValueError(
                f"page_table has shape {tuple(page_table.shape)}, and its last axis must list "
                f"{pages} pages of page_size={page_size} to cover {width} columns; or pass ends"
            )
        if table_rows is None:
            _check_broadcasts("page_table, without its last axis,", page_table.shape[:-1], rows)
    elif table_rows is not None:
        raise ValueError("table_rows picks rows of page_table, which is None; pass one")
    sort_indices = checked_flag("sort_indices", sort_indices)
    return k, dim, sort_indices, page_size, checked_flag("relative", relative), lengths


def check_indices_out(*arguments: Any) -> Options:
    scores, out = arguments[0], arguments[len(INPUTS)]
    k, dim, *rest = check_indices(*without(arguments, len(INPUTS)))
    check_out(out, (*batch_shape(scores, dim), k), torch.int32, scores.device)
    return k, dim, *rest


def check_logits(logits: Tensor, columns: str, name: str = "logits") -> None:
    check_tensor(name, logits)
    if logits.ndim == 0 or guard_or_false(logits.shape[-1] == 0):
        shape = tuple(logits.shape)
        raise ValueError(f"{name} has shape {shape}, and needs {columns} along its last axis")


def check_page_table(name: str, table: Tensor, scores: Tensor, *, is_indexed: bool) -> None:
    check_tensor(name, table, (torch.int32,))
    if table.ndim == 0 or (is_indexed and table.ndim != 2):
        wanted = "two axes: tables, and their pages" if is_indexed else "an axis of pages"
        raise ValueError(f"{name} has shape {tuple(table.shape)}, and needs {wanted}")
    check_device(name, table, "the scores", scores)


def check_per_row(
    name: str,
    x: Tensor,
    rows: Sequence[int],
    first: Tensor,
    dtypes: Sequence[torch.dtype] = INDEX_DTYPES,
    first_name: str = "scores",
) -> None:
    """A value for each row of the first tensor."""
    check_tensor(name, x, dtypes)
    _check_broadcasts(name, x.shape, rows, first_name)
    check_device(name, x, f"the {first_name}", first)


def as_count(name: str, value: Any) -> Any:
    """Reads a 0-d tensor, as `torch.topk` does. Any other value is left to the checks."""
    if not isinstance(value, Tensor):
        return value
    if value.ndim or value.dtype not in _INTEGER_DTYPES:
        raise TypeError(
            f"{name} must be an int or a 0-d integer tensor, got a {value.dtype} tensor of shape "
            f"{tuple(value.shape)}"
        )
    return value if is_jit_tracing() else value.item()


def checked_count(name: str, value: Any, least: int) -> int:
    count = checked_int(name, value)
    if is_outside(count, least, INT32_LIMIT - 1):
        raise ValueError(f"{name}={count} is out of range; use {least} to 2^31 - 1")
    return count


def _check_broadcasts(
    name: str, shape: Sequence[int], rows: Sequence[int], first_name: str = "scores"
) -> None:
    pairs = zip(reversed(shape), reversed(rows), strict=False)
    if len(shape) > len(rows) or any(
        guard_or_false(own != size) and guard_or_false(own != 1) for own, size in pairs
    ):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, and must broadcast to {tuple(rows)}, "
            f"the shape of the {first_name} without their axis of columns"
        )
