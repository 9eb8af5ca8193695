"""Softmax of rows of any width: a program reads its row for the running maximum and sum, and
again to write. Bound by memory, at two thirds of the copy rate unless the row stays in cache."""

import triton
import triton.language as tl

from rafters.core.triton_launch import TritonLaunch
from rafters.softmax.problem import Problem
from rafters.softmax.triton import common, launch
from rafters.softmax.triton.common import chunk, load_logits, load_or_zero


@triton.jit
def softmax_online(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    SIGN: tl.constexpr, FP64_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    row_max = tl.full((ROWS, 1), common.LOWEST, tl.float32)
    row_sum = tl.zeros((ROWS, 1), tl.float64)  # float32 would drift over a long row
    for start in range(0, width, COLUMNS):
        x = load_logits(*chunk(x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK), SIGN)
        new_max = tl.maximum(row_max, common.max_of_rows(x))
        row_sum *= tl.exp(common.shifted(row_max, new_max, scale, FP64_SCALE).to(tl.float64))
        row_sum += common.sum_of_rows(tl.exp(common.shifted(x, new_max, scale, FP64_SCALE)))
        row_max = new_max

    for start in range(0, width, COLUMNS):
        x = load_logits(*chunk(x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK), SIGN)
        y = common.normalize(
            common.shifted(x, row_max, scale, FP64_SCALE), row_sum.to(tl.float32), LOG
        )
        pointers, mask = chunk(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK)
        tl.store(pointers, y, mask)


@triton.jit
def softmax_online_backward(
    grad_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, grad_strides: tl.tuple,
    y_strides: tl.tuple, dx_strides: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    FP64_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    row_sum = tl.zeros((ROWS, 1), tl.float64)
    for start in range(0, width, COLUMNS):
        grad = load_or_zero(
            *chunk(grad_ptr, start, rows, width, sizes, grad_strides, COLUMNS, PACK)
        )
        y = load_or_zero(*chunk(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK))
        row_sum += common.sum_of_rows(common.gradient_terms(grad, y, LOG))

    for start in range(0, width, COLUMNS):
        grad = load_or_zero(
            *chunk(grad_ptr, start, rows, width, sizes, grad_strides, COLUMNS, PACK)
        )
        y = load_or_zero(*chunk(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK))
        dx = common.gradient(grad, y, row_sum.to(tl.float32), scale, LOG, FP64_SCALE)
        pointers, mask = chunk(dx_ptr, start, rows, width, sizes, dx_strides, COLUMNS, PACK)
        tl.store(pointers, dx, mask)


def launches(problem: Problem) -> list[TritonLaunch]:
    kernel = softmax_online_backward if problem.backward else softmax_online
    return launch.streaming_launches(problem, kernel)
