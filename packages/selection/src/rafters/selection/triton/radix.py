"""Exact top-k at any width and any k, a program to each row.

It finds the k-th best key a byte at a time, with a histogram of the row for each, then reads the
row once more and writes the winners in column order. For `sorted=True`, a second kernel ranks them
by comparing all pairs. Bound by the histograms' instructions.
"""

import triton
import triton.language as tl

from rafters.core.integers import ceil_div
from rafters.core.plan import ChainPlan, Step
from rafters.core.triton_launch import Pointer, TritonLaunch
from rafters.selection.problem import INPUTS, Order, Problem

_SHORT, _LONG = 256, 4096  # the columns of a tile
_RANKED = 64  # the side of a tile of pairs


@triton.jit
def row_offset(row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = row * 0
    for axis in tl.static_range(len(sizes) - 1):
        offset += row % sizes[axis] * strides[axis + 1]
        row = row // sizes[axis]
    return offset + row * strides[len(sizes)]


@triton.jit
def keys_of(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Unsigned, as wide as the scores, and lower for a better one."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    HIGHEST: tl.constexpr = (1 << (BITS - 1)) - 1
    INFINITY: tl.constexpr = HIGHEST >> x.dtype.fp_mantissa_width << x.dtype.fp_mantissa_width
    bits = x.to(tl.int32 if BITS == 32 else tl.int16, bitcast=True).to(tl.int32)
    size = bits & HIGHEST
    level = tl.where(size > INFINITY, HIGHEST, tl.where(bits < 0, -size, size))
    return (-level if LARGEST else level).to(tl.uint32) + HIGHEST


@triton.jit
def find_cut(
    row: tl.tensor, stride: tl.tensor, begin: tl.tensor, end: tl.tensor, rank: tl.tensor,
    LARGEST: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The key of this rank, counted from 1, and how many of the scores with that key win."""
    BITS: tl.constexpr = row.dtype.element_ty.primitive_bitwidth
    cut = tl.zeros((), tl.uint32)
    for byte in range(BITS // 8):
        shift = tl.cast(BITS - 8 - 8 * byte, tl.uint32)
        counts = tl.zeros((256,), tl.int64)
        for first in range(begin, end, COLUMNS):
            columns = first + tl.arange(0, COLUMNS).to(tl.int64)
            prefixes = keys_of(tl.load(row + columns * stride, columns < end), LARGEST) >> shift
            in_doubt = (columns < end) & (prefixes >> 8 == cut)
            counts += tl.histogram((prefixes & 255).to(tl.int32), 256, in_doubt)
        all_win = tl.cumsum(counts) < rank
        rank -= tl.sum(tl.where(all_win, counts, 0))
        cut = cut << 8 | tl.sum(all_win.to(tl.uint32))
    return cut, rank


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
    number = tl.program_id(0).to(tl.int64)
    row, stride = scores + row_offset(number, sizes, score_strides), score_strides[0]
    result = row_offset(number, sizes, result_strides)
    begin, end = number * 0, number * 0 + width
    if starts is not None:
        begin = clamped(starts + row_offset(number, sizes, start_strides), width)
    if ends is not None:
        end = clamped(ends + row_offset(number, sizes, end_strides), width)
    origin = begin if RELATIVE else number * 0
    end = tl.maximum(begin, tl.minimum(end + origin, width))
    count = tl.minimum(end - begin, k)
    cut, ties_left = find_cut(row, stride, begin, end, count, LARGEST, COLUMNS)

    taken = number * 0
    for first in range(begin, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS).to(tl.int64)
        x = tl.load(row + columns * stride, columns < end)
        keys = keys_of(x, LARGEST)
        ties = ((keys == cut) & (columns < end)).to(tl.int32)
        wins = (columns < end) & ((keys < cut) | ((keys == cut) & (tl.cumsum(ties) <= ties_left)))
        places = result + (taken + tl.cumsum(wins.to(tl.int32)) - 1) * result_strides[0]
        ties_left -= tl.sum(ties)
        taken += tl.sum(wins.to(tl.int32))
        columns -= origin
        if pages is not None:
            table = pages + row_offset(number, sizes, page_strides)
            page = columns.to(tl.int32) // page_size.to(tl.int32)
            target = tl.load(table + page * page_strides[0].to(tl.int64), wins)
            columns += (target - page) * page_size
        tl.store(indices + places, columns, wins)
        if values is not None:
            tl.store(values + places, x, wins)

    for first in range(count, k, COLUMNS):
        slots = first + tl.arange(0, COLUMNS).to(tl.int64)
        tl.store(indices + result + slots * result_strides[0], -1, slots < k)


@triton.jit
def topk_rank(
    found_indices: tl.tensor, found_values: tl.tensor, indices: tl.tensor, values: tl.tensor,
    k: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    LARGEST: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Moves SIDE of a row's winners from column order to their ranks."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(k, SIDE)
    result = row_offset(program // tiles, sizes, strides)
    slots = program % tiles * SIDE + tl.arange(0, SIDE)
    places = result + slots * strides[0]
    x = tl.load(found_values + places, slots < k)
    keys = keys_of(x, LARGEST)[:, None]

    ahead = tl.zeros((SIDE, SIDE), tl.int32)
    for first in range(0, k, SIDE):
        others = first + tl.arange(0, SIDE).to(tl.int64)
        rivals = keys_of(tl.load(found_values + result + others * strides[0], others < k), LARGEST)
        is_earlier = others[None, :] < slots[:, None]
        is_ahead = tl.where(is_earlier, rivals[None, :] <= keys, rivals[None, :] < keys)
        ahead += (is_ahead & (others < k)[None, :]).to(tl.int32)
    ranked = result + tl.sum(ahead.to(tl.int64), 1) * strides[0]
    tl.store(indices + ranked, tl.load(found_indices + places, slots < k), slots < k)
    tl.store(values + ranked, x, slots < k)


def plan(problem: Problem) -> ChainPlan:
    if problem.order != Order.BY_SCORE:
        return problem.chain(_selection(problem, "indices", "values"))
    found = {f"found_{name}": buffer for name, buffer in problem.results.items()}
    return problem.chain(
        _selection(problem, "found_indices", "found_values"), _ranking(problem), **found
    )


def _result_pointers(problem: Problem) -> list[Pointer | None]:
    values = Pointer(problem.scores.dtype, False) if problem.has_values else None
    return [Pointer(problem.views["indices"].dtype, False), values]


def _selection(problem: Problem, indices: str, values: str) -> Step:
    views = [problem.views.get(name) for name in INPUTS]
    columns = _SHORT if problem.width <= 4 * _SHORT else _LONG
    launch = TritonLaunch(
        problem.gpu,
        topk_radix,
        programs=problem.rows,
        warps=columns // _SHORT,
        pointers=[
            *(view and Pointer(view.dtype, False) for view in views),
            *_result_pointers(problem),
        ],
        scalars=[
            problem.width,
            problem.k,
            problem.page_size,
            problem.batch_sizes,
            *map(problem.strides, (*INPUTS, "indices")),
        ],
        constants={"LARGEST": problem.largest, "RELATIVE": problem.relative, "COLUMNS": columns},
    )
    inputs = [name if name in problem.views else None for name in INPUTS]
    return Step(launch, [*inputs, indices, values if problem.has_values else None])


def _ranking(problem: Problem) -> Step:
    launch = TritonLaunch(
        problem.gpu,
        topk_rank,
        programs=problem.rows * ceil_div(problem.k, _RANKED),
        warps=4,
        pointers=2 * _result_pointers(problem),
        scalars=[problem.k, problem.batch_sizes, problem.strides("indices")],
        constants={"LARGEST": problem.largest, "SIDE": _RANKED},
    )
    return Step(launch, ["found_indices", "found_values", "indices", "values"])
