"""The textbook softmax, for study: a program reads its row for the maximum, again for the sum, and
again to write. Bound by memory, at half the copy rate unless the row stays in cache."""

import triton
import triton.language as tl

from rafters.core.triton_launch import TritonLaunch
from rafters.softmax.problem import Problem
from rafters.softmax.triton import common, launch
from rafters.softmax.triton.common import chunk, load_logits


@triton.jit
def softmax_three_pass(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    SIGN: tl.constexpr, FP64_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    maxima = tl.full((ROWS, COLUMNS), common.LOWEST, tl.float32)
    for start in range(0, width, COLUMNS):
        x = load_logits(*chunk(x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK), SIGN)
        maxima = tl.maximum(maxima, x)
    row_max = common.max_of_rows(maxima)

    row_sum = tl.zeros((ROWS, 1), tl.float64)  # float32 would drift over a long row
    for start in range(0, width, COLUMNS):
        x = load_logits(*chunk(x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK), SIGN)
        row_sum += common.sum_of_rows(tl.exp(common.shifted(x, row_max, scale, FP64_SCALE)))

    for start in range(0, width, COLUMNS):
        x = load_logits(*chunk(x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK), SIGN)
        y = common.normalize(
            common.shifted(x, row_max, scale, FP64_SCALE), row_sum.to(tl.float32), LOG
        )
        pointers, mask = chunk(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK)
        tl.store(pointers, y, mask)


def launches(problem: Problem) -> list[TritonLaunch]:
    return launch.streaming_launches(problem, softmax_three_pass)
