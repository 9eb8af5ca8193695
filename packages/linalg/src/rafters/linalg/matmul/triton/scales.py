"""What the split notes of each line, and which sums of a split product are sure.

The rules are those of halves.cuh and leaders.cuh, which give the reasons. A `verdict` holds the
bits of each group's largest size, then a flag for each tile that holds a NaN.
"""

import triton
import triton.language as tl

from rafters.linalg.matmul.triton.matrices import addresses

ROOT, LOSS, LEAST, MOST, SIZE, FIELDS = (tl.constexpr(place) for place in range(6))
GROUPS = tl.constexpr(32)

LOW_SCALE = tl.constexpr(2048.0)
FAINT = tl.constexpr(2.0**-13)
LOSS_UNIT = tl.constexpr(2.0**-38)
_SAFE_SUM = tl.constexpr(2.0)
_PEAK_SHARE, _EXCESS = tl.constexpr(0.25), tl.constexpr(0.35)
_FEW_PEAKS, _ONE_SIGNED = tl.constexpr(12.0), tl.constexpr(0.25)
_ROOT_OF_LEAD = tl.constexpr(1.5**0.5)


@triton.jit
def dwarfed_sums(
    peak: tl.tensor, mean: tl.tensor, lean: tl.tensor, depth: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    few = _FEW_PEAKS * peak
    total = tl.maximum(mean * depth, few)
    others = tl.where(total > few, total - few * few / total, 0.0)
    most = tl.where(tl.abs(lean) >= _ONE_SIGNED, peak * _PEAK_SHARE**-0.5, 0.0)
    return others * tl.rsqrt(depth * (1 - _EXCESS)), most


@triton.jit
def line_size(peak: tl.tensor, mean: tl.tensor, depth: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.maximum(peak, mean * tl.sqrt(depth)))


@triton.jit
def scales_of(
    scales: tl.tensor, matrix: tl.tensor, lines: tl.tensor, batch: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    return addresses(scales, matrix, lines, tl.zeros_like(lines), batch, strides)


@triton.jit
def unscaled(
    total: tl.tensor, row: tl.tensor, has_row: tl.tensor, column: tl.tensor, has_column: tl.tensor
) -> tl.tensor:
    """The result, or NaN where only float64 can tell."""
    root = tl.load(row + ROOT, has_row, 1.0) * tl.load(column + ROOT, has_column, 1.0)
    loss = tl.load(row + LOSS, has_row, 0.0) + tl.load(column + LOSS, has_column, 0.0)
    least = tl.load(row + LEAST, has_row, 0.0) * tl.load(column + LEAST, has_column, 0.0)
    most = tl.load(row + MOST, has_row, 0.0) * tl.load(column + MOST, has_column, 0.0)
    magnitude = tl.abs(total)
    is_sure = (magnitude >= _SAFE_SUM * loss) & ((magnitude <= least) | (magnitude >= most))
    return tl.where(is_sure, total * root * root, float("nan"))


@triton.jit
def _largest_of_groups(sizes: tl.tensor) -> tl.tensor:
    return tl.max(tl.reshape(sizes, (sizes.numel // GROUPS, GROUPS)), 0)


@triton.jit
def join_crowd(verdict: tl.tensor, rows: tl.tensor, columns: tl.tensor, turn: tl.tensor) -> None:
    """Takes the sizes of a tile's lines."""
    rows, columns = _largest_of_groups(rows), _largest_of_groups(columns)
    largest = tl.maximum(rows * tl.max(columns), columns * tl.max(rows))
    groups = verdict + (tl.arange(0, GROUPS) + turn) % GROUPS
    tl.atomic_max(groups, largest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def lead(verdict: tl.tensor) -> tl.tensor:
    """The size that a leader exceeds."""
    crowd = tl.min(tl.load(verdict + tl.arange(0, GROUPS)))
    return crowd.to(tl.float32, bitcast=True) * _ROOT_OF_LEAD
