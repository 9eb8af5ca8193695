"""The textbook softmax, for study: a program reads its row for the maximum, again for the sum, and
again to write. Bound by memory, at half the copy rate unless the row stays in cache."""

import triton
import triton.language as tl

from rafters.core.plan import KernelPlan
from rafters.softmax.problem import Problem
from rafters.softmax.triton import common, tiles


@triton.jit
def softmax_three_pass(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    SIGN: tl.constexpr, EXTREME: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    tops = tl.full((ROWS, COLUMNS), common.LOWEST, tl.float32)
    for start in range(0, width, COLUMNS):
        x = common.load_logits_from(
            x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK, SIGN
        )
        tops = tl.maximum(tops, x)
    top = common.row_max(tops)

    total = tl.zeros((ROWS, 1), tl.float64)  # float32 would drift over a long row
    for start in range(0, width, COLUMNS):
        x = common.load_logits_from(
            x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK, SIGN
        )
        total += common.row_sum(tl.exp(common.gap(x, top, scale, EXTREME)))

    for start in range(0, width, COLUMNS):
        x = common.load_logits_from(
            x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK, SIGN
        )
        y = common.normalise(common.gap(x, top, scale, EXTREME), total.to(tl.float32), LOG)
        common.store_from(y_ptr, start, y, rows, width, sizes, y_strides, COLUMNS, PACK)


def plan(problem: Problem) -> KernelPlan:
    return tiles.streaming_plan(problem, softmax_three_pass)
