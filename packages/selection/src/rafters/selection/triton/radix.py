"""Exact top-k at any width and any k, of floats or integers, a program to each row.

A long row is first shortened to its candidates, if k is a small part of it. The program finds the
k-th best key among those, or else in the row, and writes the winners in column order. For
`sorted=True`, a second kernel ranks them by comparing all pairs. Bound by the scans' instructions.
"""

from dataclasses import replace
from math import ceil, sqrt

import torch
import triton
import triton.language as tl

from rafters.core.integers import ceil_div, clamp, next_power_of_two
from rafters.core.layout import TensorSpec
from rafters.core.symbolic import lift
from rafters.core.triton_launch import Constant, Scalar, TritonLaunch
from rafters.core.triton_rows import row_offset
from rafters.core.tuning import tuning
from rafters.selection.problem import INPUTS, INT32_LIMIT, STRIDED, Order, Problem
from rafters.selection.triton.candidates import list_candidates
from rafters.selection.triton.threshold import find_threshold, keys_of

_RANKED = 64  # the side of a tile of pairs


@triton.jit
def integer(x: tl.tensor, row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return tl.load(x + row_offset(row, sizes, strides)).to(tl.int64)


@triton.jit
def clamped(column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(column, 0), width)


@triton.jit
def topk_radix(
    scores: tl.tensor, starts: tl.tensor, ends: tl.tensor, pages: tl.tensor, table_rows: tl.tensor,
    offsets: tl.tensor, indices: tl.tensor, values: tl.tensor, listed_scores: tl.tensor,
    listed_columns: tl.tensor, width: tl.tensor, k: tl.tensor, capacity: tl.tensor,
    page_size: tl.tensor, reach: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    sizes: tl.tuple, score_strides: tl.tuple, start_strides: tl.tuple, end_strides: tl.tuple,
    page_strides: tl.tuple, table_row_strides: tl.tuple, offset_strides: tl.tuple,
    result_strides: tl.tuple, LARGEST: tl.constexpr, RELATIVE: tl.constexpr, LENGTHS: tl.constexpr,
    SAMPLES: tl.constexpr, HELD: tl.constexpr, COLUMNS: tl.constexpr, WRITTEN: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    begin, end = index * 0, index * 0 + width
    if starts is not None:
        begin = clamped(integer(starts, index, sizes, start_strides), width)
    if ends is not None:
        end = clamped(integer(ends, index, sizes, end_strides), width) + begin * LENGTHS
    end = tl.minimum(tl.minimum(end, width), begin * RELATIVE + reach)
    if pages is not None:
        pages += row_offset(index, sizes, page_strides)
    if table_rows is not None:
        table = integer(table_rows, index, sizes, table_row_strides)
        end = tl.where((table >= 0) & (table < tables), end, 0)
        pages += table * table_stride
    length = tl.maximum(end - begin, 0)
    count = tl.minimum(length, k)
    row = scores + row_offset(index, sizes, score_strides) + begin * score_strides[0]

    stride, is_listed = index * 0 + score_strides[0], index < 0
    if listed_scores is not None:
        listed_scores += index * capacity
        listed_columns += index * capacity
        if length > tl.maximum(capacity, HELD):
            found = list_candidates(
                row, score_strides[0], length, k, listed_scores, listed_columns, capacity, LARGEST,
                SAMPLES, COLUMNS,
            )  # fmt: skip
            is_listed = (k <= found) & (found <= capacity)
            if is_listed:
                row, stride, length = listed_scores, index * 0 + 1, found
    threshold, ties_left = find_threshold(row, stride, length, count, LARGEST, HELD, COLUMNS)

    result, taken = row_offset(index, sizes, result_strides), index * 0
    for first in range(0, length, WRITTEN):
        columns = first + tl.arange(0, WRITTEN).to(tl.int64)
        present = tl.arange(0, WRITTEN) < tl.minimum(length - first, WRITTEN).to(tl.int32)
        x = tl.load(row + columns * stride, present)
        keys = keys_of(x, LARGEST)
        # One scan counts better scores in the low half of a word, and ties in the high half.
        marks = tl.where(
            present, tl.where(keys == threshold, 1 << 16, (keys < threshold).to(tl.int32)), 0
        )
        inclusive, tile_sum = tl.cumsum(marks), tl.sum(marks)
        room = tl.minimum(ties_left, WRITTEN).to(tl.int32)
        wins = (marks == 1) | ((marks > 1) & (inclusive >> 16 <= room))
        slots = taken + ((inclusive & 0xFFFF) + tl.minimum(inclusive >> 16, room) - 1)
        targets = result + slots * result_strides[0]
        ties_left -= tl.minimum(tile_sum >> 16, room)
        taken += (tile_sum & 0xFFFF) + tl.minimum(tile_sum >> 16, room)
        if listed_scores is not None:
            columns = tl.where(
                is_listed, tl.load(listed_columns + columns, wins & is_listed), columns
            )
        columns += begin * (1 - RELATIVE)
        if pages is not None:
            page = columns.to(tl.int32) // page_size.to(tl.int32)
            target = tl.load(pages + page * page_strides[0].to(tl.int64), wins)
            columns += (target - page) * page_size
        if offsets is not None:
            columns += integer(offsets, index, sizes, offset_strides)
        tl.store(indices + targets, columns, wins)
        if values is not None:
            tl.store(values + targets, x, wins)

    for first in range(count, k, WRITTEN):
        slots = first + tl.arange(0, WRITTEN).to(tl.int64)
        tl.store(indices + result + slots * result_strides[0], -1, slots < k)


@triton.jit
def topk_rank(
    found_indices: tl.tensor, found_values: tl.tensor, indices: tl.tensor, values: tl.tensor,
    k: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    LARGEST: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts by score: moves SIDE of a row's winners from column order to their ranks."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(k, SIDE)
    result = row_offset(program // tiles, sizes, strides)
    slots = program % tiles * SIDE + tl.arange(0, SIDE)
    offsets = result + slots * strides[0]
    x = tl.load(found_values + offsets, slots < k)
    keys = keys_of(x, LARGEST)[:, None]

    ahead = tl.zeros((SIDE, SIDE), tl.int32)
    for first in range(0, k, SIDE):
        others = first + tl.arange(0, SIDE).to(tl.int64)
        other_keys = keys_of(
            tl.load(found_values + result + others * strides[0], others < k), LARGEST
        )
        is_earlier = others[None, :] < slots[:, None]
        is_ahead = tl.where(is_earlier, other_keys[None, :] <= keys, other_keys[None, :] < keys)
        ahead += (is_ahead & (others < k)[None, :]).to(tl.int32)
    ranked = result + tl.sum(ahead.to(tl.int64), 1) * strides[0]
    tl.store(indices + ranked, tl.load(found_indices + offsets, slots < k), slots < k)
    tl.store(values + ranked, x, slots < k)


def launches(problem: Problem) -> list[TritonLaunch]:
    # Marked as misaligned, so that a tensor's alignment selects no variant: no load is vectorized.
    specs = {name: replace(x, misalignment=1) for name, x in problem.tensors.items()}
    inputs, results = [*map(specs.get, INPUTS)], [*map(specs.get, ("indices", "values"))]
    if problem.order != Order.BY_SCORE:
        return [_selection(problem, inputs + results)]
    found = [x and replace(x, name=f"found_{x.name}") for x in results]
    scalars = problem.k, problem.scores.batch_sizes, problem.strides("indices")
    constants = {"LARGEST": problem.largest, "SIDE": _RANKED}
    programs = problem.rows * ceil_div(problem.k, _RANKED)
    rank = TritonLaunch(problem.gpu, topk_rank, found + results, scalars, constants, programs, 4)
    return [_selection(problem, inputs + found), rank]


def _capacity(width: int, k: int, samples: int) -> int:
    """The candidates that a sample's threshold lets pass, with four standard deviations more."""
    expected = k * samples / width
    rank = expected + 4 * sqrt(expected) + 6
    return ceil((rank + 4 * sqrt(rank)) * width / samples)


def _selection(problem: Problem, tensors: list[TensorSpec | None]) -> TritonLaunch:
    scores, width, tuned = problem.scores, problem.width, tuning(problem.gpu, "topk")
    samples = clamp(next_power_of_two(width // 16), 256, tuned.triton_samples)
    expected = lift(_capacity, width, problem.k, samples)
    is_long = tuned.triton_unsampled < width < INT32_LIMIT // 2 and 4 * expected <= width
    held = min(next_power_of_two(expected if is_long else width), tuned.triton_held)
    warps = max(ceil_div(max(held, samples * is_long), tuned.triton_warp_held), 1)
    if problem.gpu and problem.rows <= 2 * problem.gpu.sm_count:
        warps = clamp(next_power_of_two(width // 1024), warps, 16)
    columns = min(warps * tuned.triton_warp_columns, max(next_power_of_two(width), 32))
    capacity = 0
    lists: list[TensorSpec | None] = [None, None]
    if is_long:  # a tile of ties may come on top
        capacity = lift(
            min, expected + columns, width * scores.dtype.itemsize // (4 + scores.dtype.itemsize)
        )
        size = (problem.rows * capacity,)
        lists = [
            TensorSpec("listed_scores", scores.dtype, size, (1,), misalignment=1),
            TensorSpec("listed_columns", torch.int32, size, (1,), misalignment=1),
        ]
    strides: list[tuple[Scalar, ...]] = [*map(problem.strides, STRIDED)]
    if scores.column_stride == 1:
        strides[0] = (Constant(1), *strides[0][1:])
    scalars: list[Scalar] = [width, problem.k, capacity, problem.page_size, problem.reach]
    scalars += [problem.tables, problem.table_stride, scores.batch_sizes, *strides]
    constants = {
        "LARGEST": problem.largest,
        "RELATIVE": int(problem.relative),
        "LENGTHS": int(problem.lengths),
        "SAMPLES": samples * is_long,
        "HELD": held,
        "COLUMNS": columns,
        "WRITTEN": min(columns, warps * tuned.triton_warp_written),
    }
    return TritonLaunch(
        problem.gpu, topk_radix, [*tensors, *lists], scalars, constants, problem.rows, warps
    )
