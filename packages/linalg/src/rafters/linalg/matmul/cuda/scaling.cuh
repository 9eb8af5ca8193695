// How split.cu represents a float32 operand for wgmma.cu, and which results need repair.
//
// A row is scaled by a power of four that puts its largest magnitude between 2^13 and 2^15. Each
// value then is high + low / LOW_SCALE, both float16, to within 2^-23 of itself. In memory,
// SPLIT_RUN high parts alternate with their low parts.
#pragma once
#include "outliers.cuh"

constexpr int SPLIT_RUN = 32;
constexpr float LOW_SCALE = 2048;

// A scaled value below TINY underflows in float16, by up to four UNDERFLOW_UNITs. Each unit moves a
// product by less than 2^-23, which is within the rounding error of a sum of SAFE_SUM or more.
constexpr float TINY = 0x1p-13f, UNDERFLOW_UNIT = 0x1p-38f, SAFE_SUM = 2;

// Tensor cores truncate the terms that they add to a far larger one, and if those terms have one
// sign, the errors add up. So for two rows of mostly one sign, a sum is risky if the product of
// their amax is over AMAX_SHARE of it, and their other values would fall short of it by EXCESS.
//
// The other values count as the row's sum of magnitudes, less a part that grows to all of it where
// that sum is only FEW_AMAX times amax. The constants are fitted to errors on heavy-tailed data.
constexpr float AMAX_SHARE = 0.25f, EXCESS = 0.35f, FEW_AMAX = 12, ONE_SIGNED = 0.25f;

using RiskyRange = Pack<bf16, 2>;

// A row's factors of the two bounds: a sum is risky if it lies between the products of two rows'.
__device__ inline RiskyRange risky_range(float amax, float mean, float mean_sign, float k_size) {
  const float row_sum = mean * k_size, few = FEW_AMAX * amax;
  const float others = fmaxf(row_sum - few * few * rcp_approx(row_sum), 0);
  const float upper = fabsf(mean_sign) >= ONE_SIGNED ? amax * rsqrtf(AMAX_SHARE) : 0;
  return RiskyRange::from({others * rsqrtf(k_size * (1 - EXCESS)), upper});
}

struct alignas(16) RowScale {
  // The square root of the factor that undoes the scaling, so that the product of two is never
  // subnormal or infinite. NaN for a row that is not finite.
  float root;
  u32 underflow;  // in whole units, so that the order of the atomic additions does not matter
  RiskyRange risky;
  float weight;  // see outliers.cuh
};

// Two rows can have risky sums only if the product of their risks is over 1.
__device__ inline float risk(RowScale row) {
  return row.risky[1] > 0 ? 1.01f * row.risky[1] * rcp_approx(row.risky[0]) : 0;
}

// An element of the result from its scaled sum, or NaN if repair.cu must compute it again.
__device__ inline float unscaled(float sum, RowScale row, RowScale column) {
  const float root = row.root * column.root, magnitude = fabsf(sum);
  const float underflow = float(row.underflow) + float(column.underflow);
  const bool is_risky =
      (magnitude > row.risky[0] * column.risky[0]) & (magnitude < row.risky[1] * column.risky[1]);
  return (magnitude >= SAFE_SUM * underflow) & !is_risky ? sum * root * root : not_a_number();
}
