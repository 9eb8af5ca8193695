"""Addressing and arithmetic that the Triton kernels share.

Every kernel takes its tensors, then `count` rows of `width` columns, the `sizes` of the batch axes
(innermost first), each tensor's strides (the column's, then the batch axes'), and `scale`. Then:

    ROWS, COLUMNS  the tile
    PACK           every row starts and ends on a multiple of it; 0 if columns are strided
    LOG            log_softmax
    SIGN           the scale's sign, applied as the forward loads; `scale` is then positive
    FP64_SCALE     `scale` is a float64, too large or too small for float32 arithmetic
"""

import triton
import triton.language as tl

from rafters.core import triton_rows
from rafters.core.triton_rows import known_multiple

LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def tile_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def tile_mask(
    rows: tl.tensor, columns: tl.tensor, count: tl.tensor, width: tl.tensor, PACK: tl.constexpr
) -> tl.tensor:
    return (rows < count)[:, None] & (columns < known_multiple(width, PACK))[None, :]


@triton.jit
def addresses(
    tensor: tl.tensor, rows: tl.tensor, columns: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    PACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return triton_rows.addresses(tensor, rows[:, None], columns[None, :], sizes, strides, PACK)


@triton.jit
def load_logits(pointers: tl.tensor, mask: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Padding is -inf, which adds nothing to a sum."""
    if SIGN == 1:
        x = tl.load(pointers, mask, other=float("-inf")).to(tl.float32)
    else:
        x = tl.where(mask, tl.load(pointers, mask).to(tl.float32) * SIGN, float("-inf"))
    return x


@triton.jit
def load_or_zero(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def max_of_rows(x: tl.tensor) -> tl.tensor:
    """At least LOWEST, so that -inf minus it is -inf."""
    return tl.maximum(tl.max(x, 1, keep_dims=True), LOWEST)


@triton.jit
def sum_of_rows(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def shifted(
    x: tl.tensor, row_max: tl.tensor, scale: tl.tensor, FP64_SCALE: tl.constexpr
) -> tl.tensor:
    """scale * (x - row_max). Halving both first keeps the difference from overflowing."""
    if FP64_SCALE:
        result = ((x.to(tl.float64) - row_max.to(tl.float64)) * scale).to(tl.float32)
    else:
        result = (0.5 * x - 0.5 * row_max) * (2 * scale)
    return result


@triton.jit
def normalize(logits: tl.tensor, row_sum: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    return logits - tl.log(row_sum) if LOG else tl.exp(logits) * (1 / row_sum)


@triton.jit
def gradient_terms(grad: tl.tensor, y: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """What the backward sums over a row."""
    return grad if LOG else grad * y


@triton.jit
def gradient(
    grad: tl.tensor, y: tl.tensor, row_sum: tl.tensor, scale: tl.tensor, LOG: tl.constexpr,
    FP64_SCALE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    result = grad - tl.exp(y) * row_sum if LOG else y * (grad - row_sum)
    if FP64_SCALE:
        result = result.to(tl.float64)
    return (result * scale).to(tl.float32)


@triton.jit
def chunk(
    tensor: tl.tensor, start: tl.tensor, rows: tl.tensor, width: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, COLUMNS: tl.constexpr, PACK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The addresses and the mask of COLUMNS columns from `start` on, in a loop over one row."""
    columns = start + tl.arange(0, COLUMNS)
    mask = (columns < known_multiple(width, PACK))[None, :]
    return addresses(tensor, rows, columns, sizes, strides, PACK), mask
