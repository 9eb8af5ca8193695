"""What the split records of each operand row, and which results of a split product need repair.

The rules are those of scaling.cuh and outliers.cuh, which give the reasons. `repair_info` holds the
bits of each group's largest weight, then a flag for each tile that holds a NaN.
"""

import triton
import triton.language as tl

from rafters.linalg.matmul.triton.matrices import addresses

ROOT, UNDERFLOW, LOWER, UPPER, WEIGHT, FIELDS = map(tl.constexpr, range(6))
GROUPS = tl.constexpr(32)

LOW_SCALE = tl.constexpr(2048.0)
TINY = tl.constexpr(2.0**-13)
UNDERFLOW_UNIT = tl.constexpr(2.0**-38)
_SAFE_SUM = tl.constexpr(2.0)
_AMAX_SHARE, _EXCESS = tl.constexpr(0.25), tl.constexpr(0.35)
_FEW_AMAX, _ONE_SIGNED = tl.constexpr(12.0), tl.constexpr(0.25)
_SQRT_OUTLIER_RATIO = tl.constexpr(1.5**0.5)


@triton.jit
def risky_range(
    amax: tl.tensor, mean: tl.tensor, mean_sign: tl.tensor, k_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    few = _FEW_AMAX * amax
    row_sum = tl.maximum(mean * k_size, few)
    others = tl.where(row_sum > few, row_sum - few * few / row_sum, 0.0)
    upper = tl.where(tl.abs(mean_sign) >= _ONE_SIGNED, amax * _AMAX_SHARE**-0.5, 0.0)
    return others * tl.rsqrt(k_size * (1 - _EXCESS)), upper


@triton.jit
def row_weight(amax: tl.tensor, mean: tl.tensor, k_size: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.maximum(amax, mean * tl.sqrt(k_size)))


@triton.jit
def scales_of(
    scales: tl.tensor, matrix: tl.tensor, mn: tl.tensor, batch: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    return addresses(scales, matrix, mn, tl.zeros_like(mn), batch, strides)


@triton.jit
def unscaled(
    acc: tl.tensor, row: tl.tensor, has_row: tl.tensor, column: tl.tensor, has_column: tl.tensor
) -> tl.tensor:
    """The result, or NaN where it needs repair."""
    root = tl.load(row + ROOT, has_row, 1.0) * tl.load(column + ROOT, has_column, 1.0)
    underflow = tl.load(row + UNDERFLOW, has_row, 0.0) + tl.load(
        column + UNDERFLOW, has_column, 0.0
    )
    lower = tl.load(row + LOWER, has_row, 0.0) * tl.load(column + LOWER, has_column, 0.0)
    upper = tl.load(row + UPPER, has_row, 0.0) * tl.load(column + UPPER, has_column, 0.0)
    magnitude = tl.abs(acc)
    is_safe = (magnitude >= _SAFE_SUM * underflow) & ((magnitude <= lower) | (magnitude >= upper))
    return tl.where(is_safe, acc * root * root, float("nan"))


@triton.jit
def _group_weights(weights: tl.tensor) -> tl.tensor:
    return tl.max(tl.reshape(weights, (weights.numel // GROUPS, GROUPS)), 0)


@triton.jit
def add_group_weights(
    repair_info: tl.tensor, rows: tl.tensor, columns: tl.tensor, rotation: tl.tensor
) -> None:
    """Takes the weights of a tile's rows of A and of B."""
    rows, columns = _group_weights(rows), _group_weights(columns)
    heaviest = tl.maximum(rows * tl.max(columns), columns * tl.max(rows))
    groups = repair_info + (tl.arange(0, GROUPS) + rotation) % GROUPS
    tl.atomic_max(groups, heaviest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def outlier_threshold(repair_info: tl.tensor) -> tl.tensor:
    """The weight that an outlier exceeds."""
    lightest = tl.min(tl.load(repair_info + tl.arange(0, GROUPS)))
    return lightest.to(tl.float32, bitcast=True) * _SQRT_OUTLIER_RATIO
