"""Softmax with each row in one tile: one read, one write; bound by memory."""

import triton
import triton.language as tl

from rafters.core.triton_launch import TritonLaunch
from rafters.softmax.problem import Problem
from rafters.softmax.triton import common, launch


@triton.jit
def softmax_fused(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, x_strides: tl.tuple, y_strides: tl.tuple,
    scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    SIGN: tl.constexpr, FP64_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = common.tile_rows(ROWS), tl.arange(0, COLUMNS)
    mask = common.tile_mask(rows, columns, count, width, PACK)
    x = common.load_logits(
        common.addresses(x_ptr, rows, columns, sizes, x_strides, PACK), mask, SIGN
    )
    logits = common.shifted(x, common.max_of_rows(x), scale, FP64_SCALE)
    y = common.normalize(logits, common.sum_of_rows(tl.exp(logits)), LOG)
    tl.store(common.addresses(y_ptr, rows, columns, sizes, y_strides, PACK), y, mask)


@triton.jit
def softmax_fused_backward(
    grad_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, grad_strides: tl.tuple,
    y_strides: tl.tuple, dx_strides: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PACK: tl.constexpr, LOG: tl.constexpr,
    FP64_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = common.tile_rows(ROWS), tl.arange(0, COLUMNS)
    mask = common.tile_mask(rows, columns, count, width, PACK)
    grad = common.load_or_zero(
        common.addresses(grad_ptr, rows, columns, sizes, grad_strides, PACK), mask
    )
    y = common.load_or_zero(common.addresses(y_ptr, rows, columns, sizes, y_strides, PACK), mask)
    row_sum = common.sum_of_rows(common.gradient_terms(grad, y, LOG))
    dx = common.gradient(grad, y, row_sum, scale, LOG, FP64_SCALE)
    tl.store(common.addresses(dx_ptr, rows, columns, sizes, dx_strides, PACK), dx, mask)


def launches(problem: Problem) -> list[TritonLaunch]:
    return launch.fused_launches(
        problem, softmax_fused_backward if problem.backward else softmax_fused
    )
