"""Exact top-k at any width and any k, a program to each row.

It finds the k-th best key four bits at a time, with a histogram of the row for each, then reads the
row once more and writes the winners in column order. For `sorted=True`, a second kernel ranks them
by comparing all pairs. Bound by the histograms' instructions.
"""

from dataclasses import replace

import triton
import triton.language as tl

from rafters.core.integers import ceil_div
from rafters.core.layout import TensorSpec
from rafters.core.triton_launch import Scalar, TritonLaunch
from rafters.core.triton_rows import row_offset
from rafters.selection.problem import INPUTS, STRIDED, Order, Problem

_WARP_COLUMNS = 256  # of a tile
_RANKED = 64  # the side of a tile of pairs


@triton.jit
def keys_of(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Unsigned, as wide as the scores, and lower for a better one."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    HIGHEST: tl.constexpr = (1 << (BITS - 1)) - 1
    INFINITY: tl.constexpr = HIGHEST >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
    bits = x.to(tl.int32 if BITS == 32 else tl.int16, bitcast=True).to(tl.int32)
    magnitude = bits & HIGHEST
    ordinal = tl.where(magnitude > INFINITY, HIGHEST, tl.where(bits < 0, -magnitude, magnitude))
    return (-ordinal if LARGEST else ordinal).to(tl.uint32) + HIGHEST


@triton.jit
def count_digits(
    row: tl.tensor, stride: tl.tensor, begin: tl.tensor, end: tl.tensor, low: tl.tensor,
    shift: tl.tensor, LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many keys have each of the 16 values of `(key - low) >> shift`.

    A lane counts eight scores in the nibbles of a word, and up to 31 such words in the bytes of
    two. That is several times faster than `tl.histogram`.
    """
    NIBBLES: tl.constexpr = 0x0F0F0F0F0F0F0F0F
    LANES: tl.constexpr = COLUMNS // 8
    # Triton lays threads along the first axis, so the sum over the second needs no shuffle.
    offsets = tl.arange(0, LANES)[:, None] + tl.arange(0, 8)[None, :] * LANES
    steps = offsets.to(tl.int64) * stride
    digits = tl.arange(0, 16)[None, :]
    counts = tl.zeros((16,), tl.int64)
    for chunk in range(begin, end, 31 * COLUMNS):
        even, odd = tl.zeros((LANES,), tl.int64), tl.zeros((LANES,), tl.int64)
        for first in range(chunk, tl.minimum(chunk + 31 * COLUMNS, end), COLUMNS):
            inside = offsets < tl.minimum(end - first, COLUMNS).to(tl.int32)
            digit = (keys_of(tl.load(row + first * stride + steps, inside), LARGEST) - low) >> shift
            word = tl.sum((inside & (digit < 16)).to(tl.int64) << (digit % 16 * 4).to(tl.int64), 1)
            even += word & NIBBLES
            odd += word >> 4 & NIBBLES
        words = tl.where(digits % 2 == 0, even[:, None], odd[:, None])
        counts += tl.sum((words >> digits // 2 * 8).to(tl.int32) & 255, 0)
    return counts


@triton.jit
def find_threshold(
    row: tl.tensor, stride: tl.tensor, begin: tl.tensor, end: tl.tensor, rank: tl.tensor,
    LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The threshold key, and how many of the scores that tie at it are among the `rank` best. All
    scores with a lower key are."""
    low = tl.zeros((), tl.uint32)
    shift = tl.full((), row.dtype.element_ty.primitive_bitwidth, tl.uint32)
    while (shift > 0) & (rank > 0):
        shift -= 4
        counts = count_digits(row, stride, begin, end, low, shift, LARGEST, COLUMNS)
        all_win = (tl.cumsum(counts) <= rank) & (tl.arange(0, 16) < 15)
        rank -= tl.sum(tl.where(all_win, counts, 0))
        low += tl.sum(all_win.to(tl.uint32)) << shift
    return low, rank


@triton.jit
def clamped(bound: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bound).to(tl.int64), 0), width)


@triton.jit
def topk_radix(
    scores: tl.tensor, starts: tl.tensor, ends: tl.tensor, pages: tl.tensor, indices: tl.tensor,
    values: tl.tensor, width: tl.tensor, k: tl.tensor, page_size: tl.tensor, sizes: tl.tuple,
    score_strides: tl.tuple, start_strides: tl.tuple, end_strides: tl.tuple, page_strides: tl.tuple,
    result_strides: tl.tuple,
    LARGEST: tl.constexpr, RELATIVE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row_index = tl.program_id(0).to(tl.int64)
    row, stride = scores + row_offset(row_index, sizes, score_strides), score_strides[0]
    result = row_offset(row_index, sizes, result_strides)
    begin, end = row_index * 0, row_index * 0 + width
    if starts is not None:
        begin = clamped(starts + row_offset(row_index, sizes, start_strides), width)
    if ends is not None:
        end = clamped(ends + row_offset(row_index, sizes, end_strides), width)
    origin = begin if RELATIVE else row_index * 0
    end = tl.maximum(begin, tl.minimum(end + origin, width))
    count = tl.minimum(end - begin, k)
    threshold, ties_left = find_threshold(row, stride, begin, end, count, LARGEST, COLUMNS)

    taken = row_index * 0
    for first in range(begin, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS).to(tl.int64)
        x = tl.load(row + columns * stride, columns < end)
        keys = keys_of(x, LARGEST)
        # One scan counts better scores in the low half of a word, and ties in the high half.
        marks = tl.where(
            columns < end, tl.where(keys == threshold, 1 << 16, (keys < threshold).to(tl.int32)), 0
        )
        inclusive, tile_sum = tl.cumsum(marks), tl.sum(marks)
        room = tl.minimum(ties_left, COLUMNS).to(tl.int32)
        wins = (marks == 1) | ((marks > 1) & (inclusive >> 16 <= room))
        slots = taken + ((inclusive & 0xFFFF) + tl.minimum(inclusive >> 16, room) - 1)
        offsets = result + slots * result_strides[0]
        ties_left -= tl.minimum(tile_sum >> 16, room)
        taken += (tile_sum & 0xFFFF) + tl.minimum(tile_sum >> 16, room)
        columns -= origin
        if pages is not None:
            table = pages + row_offset(row_index, sizes, page_strides)
            page = columns.to(tl.int32) // page_size.to(tl.int32)
            target = tl.load(table + page * page_strides[0].to(tl.int64), wins)
            columns += (target - page) * page_size
        tl.store(indices + offsets, columns, wins)
        if values is not None:
            tl.store(values + offsets, x, wins)

    for first in range(count, k, COLUMNS):
        slots = first + tl.arange(0, COLUMNS).to(tl.int64)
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


def _selection(problem: Problem, tensors: list[TensorSpec | None]) -> TritonLaunch:
    warps = 1 if problem.width <= 8192 else 16
    scalars: list[Scalar] = [problem.width, problem.k, problem.page_size]
    scalars += [problem.scores.batch_sizes, *map(problem.strides, STRIDED)]
    constants = {
        "LARGEST": problem.largest,
        "RELATIVE": problem.relative,
        "COLUMNS": warps * _WARP_COLUMNS,
    }
    return TritonLaunch(problem.gpu, topk_radix, tensors, scalars, constants, problem.rows, warps)
