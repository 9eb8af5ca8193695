"""Softmax of rows of any width: a program reads its row for the running maximum and sum, and
again to write. Bound by memory, at two thirds of the copy rate unless the row stays in cache."""

import triton
import triton.language as tl

from rafters.core.plan import KernelPlan
from rafters.softmax.problem import Problem
from rafters.softmax.triton import common, tiles


@triton.jit
def softmax_online(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    SIGN: tl.constexpr, EXTREME: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    top = tl.full((ROWS, 1), common.LOWEST, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float64)  # float32 would drift over a long row
    for start in range(0, width, COLUMNS):
        x = common.load_logits_from(
            x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK, SIGN
        )
        new_top = tl.maximum(top, common.row_max(x))
        total *= tl.exp(common.gap(top, new_top, scale, EXTREME).to(tl.float64))
        total += common.row_sum(tl.exp(common.gap(x, new_top, scale, EXTREME)))
        top = new_top

    for start in range(0, width, COLUMNS):
        x = common.load_logits_from(
            x_ptr, start, rows, width, sizes, x_strides, COLUMNS, PACK, SIGN
        )
        y = common.normalise(common.gap(x, top, scale, EXTREME), total.to(tl.float32), LOG)
        common.store_from(y_ptr, start, y, rows, width, sizes, y_strides, COLUMNS, PACK)


@triton.jit
def softmax_online_backward(
    grad_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, grad_strides: tl.tuple,
    y_strides: tl.tuple, dx_strides: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    EXTREME: tl.constexpr,
) -> None:  # fmt: skip
    rows = common.tile_rows(ROWS)
    total = tl.zeros((ROWS, 1), tl.float64)
    for start in range(0, width, COLUMNS):
        grad = common.load_from(grad_ptr, start, rows, width, sizes, grad_strides, COLUMNS, PACK)
        y = common.load_from(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK)
        total += common.row_sum(common.gradient_terms(grad, y, LOG))

    for start in range(0, width, COLUMNS):
        grad = common.load_from(grad_ptr, start, rows, width, sizes, grad_strides, COLUMNS, PACK)
        y = common.load_from(y_ptr, start, rows, width, sizes, y_strides, COLUMNS, PACK)
        dx = common.gradient(grad, y, total.to(tl.float32), scale, LOG, EXTREME)
        common.store_from(dx_ptr, start, dx, rows, width, sizes, dx_strides, COLUMNS, PACK)


def plan(problem: Problem) -> KernelPlan:
    kernel = softmax_online_backward if problem.backward else softmax_online
    return tiles.streaming_plan(problem, kernel)
