"""Addressing and arithmetic that the Triton kernels share.

Every kernel takes its tensors, then `count` rows of `width` columns, the `sizes` of the batch axes
(innermost first), each tensor's strides (the column's, then the batch axes'), and `scale`. Then:

    ROWS, COLUMNS  the tile
    PACK           every row starts and ends on a multiple of it; 0 if columns are strided
    LOG            log_softmax
    SIGN           the scale's sign, applied as the forward loads; `scale` is then positive
    EXTREME        `scale` is a float64, too large or too small for float32 arithmetic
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
def row_max(x: tl.tensor) -> tl.tensor:
    """At least LOWEST, so that -inf minus it is -inf."""
    return tl.maximum(tl.max(x, 1, keep_dims=True), LOWEST)


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def gap(x: tl.tensor, top: tl.tensor, scale: tl.tensor, EXTREME: tl.constexpr) -> tl.tensor:
    """scale * (x - top). The difference of the halves cannot overflow."""
    if EXTREME:
        result = ((x.to(tl.float64) - top.to(tl.float64)) * scale).to(tl.float32)
    else:
        result = (0.5 * x - 0.5 * top) * (2 * scale)
    return result


@triton.jit
def normalise(gaps: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    return gaps - tl.log(total) if LOG else tl.exp(gaps) * (1 / total)


@triton.jit
def gradient_terms(grad: tl.tensor, y: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """What the backward sums over a row."""
    return grad if LOG else grad * y


@triton.jit
def gradient(
    grad: tl.tensor, y: tl.tensor, total: tl.tensor, scale: tl.tensor, LOG: tl.constexpr,
    EXTREME: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    result = grad - tl.exp(y) * total if LOG else y * (grad - total)
    if EXTREME:
        result = result.to(tl.float64)
    return (result * scale).to(tl.float32)


@triton.jit
def load_logits_from(
    x_ptr: tl.tensor, start: tl.tensor, rows: tl.tensor, width: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, COLUMNS: tl.constexpr, PACK: tl.constexpr, SIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of a loop over a single row."""
    columns = start + tl.arange(0, COLUMNS)
    mask = (columns < known_multiple(width, PACK))[None, :]
    return load_logits(addresses(x_ptr, rows, columns, sizes, strides, PACK), mask, SIGN)


@triton.jit
def load_from(
    tensor: tl.tensor, start: tl.tensor, rows: tl.tensor, width: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, COLUMNS: tl.constexpr, PACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = start + tl.arange(0, COLUMNS)
    mask = (columns < known_multiple(width, PACK))[None, :]
    return load_or_zero(addresses(tensor, rows, columns, sizes, strides, PACK), mask)


@triton.jit
def store_from(
    tensor: tl.tensor, start: tl.tensor, values: tl.tensor, rows: tl.tensor, width: tl.tensor,
    sizes: tl.tuple, strides: tl.tuple, COLUMNS: tl.constexpr, PACK: tl.constexpr,
) -> None:  # fmt: skip
    columns = start + tl.arange(0, COLUMNS)
    mask = (columns < known_multiple(width, PACK))[None, :]
    tl.store(addresses(tensor, rows, columns, sizes, strides, PACK), values, mask)
