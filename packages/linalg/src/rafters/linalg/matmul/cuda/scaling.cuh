// How a float32 operand is split into float16 parts, and which results need repair.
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

__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// A row is divided by 4 to this power.
__device__ inline int root_exponent(u32 amax_bits, int headroom = 0) {
  return max(int(amax_bits >> 23) - 127 - 13 + headroom >> 1, -63);
}

struct alignas(16) RowScale {
  Pack<bf16, 2> root_and_crest;  // the latter is negative unless the row `has_low`
  u32 underflow;  // in whole units, so that the order of the atomic additions does not matter
  RiskyRange risky;
  float weight;  // see outliers.cuh

  // Without underflow. `amax` and `mean` are of the scaled magnitudes. No LONG sum is risky, as its
  // bound allows for the truncation. Instead, results that dwarf the others count as outliers.
  template <bool LONG>
  __device__ static RowScale of(int exponent, float amax, float mean, float mean_sign, bool has_low,
                                float k_size) {
    const float root = !(mean <= FLOAT_MAX) ? not_a_number() : amax ? power_of_two(exponent) : 1;
    const float crest = amax && root > 0 ? fminf(amax * rcp_approx(mean), k_size) : 0;
    const float weight =
        LONG ? bulk_weight(mean * k_size, rcp_approx(k_size)) : row_weight(amax, mean, k_size);
    return {Pack<bf16, 2>::from({root, has_low ? crest : -crest}), 0,
            LONG ? RiskyRange{} : risky_range(amax, mean, mean_sign, k_size),
            root > 0 ? weight * root : 0};
  }

  // The square root of the factor that undoes the scaling, so that the product of two is never
  // subnormal or infinite. NaN for a row that is not finite.
  __device__ float root() const { return root_and_crest[0]; }

  // The crest factor: the largest magnitude over the mean one.
  __device__ float crest() const { return fabsf(root_and_crest[1]); }

  // Whether its values need their low parts, judged by the largest.
  __device__ bool has_low() const { return root_and_crest[1] > 0; }

  // Two rows can have risky sums only if the product of their risks is over 1.
  __device__ float risk() const {
    return risky[1] > 0 ? 1.01f * risky[1] * rcp_approx(risky[0]) : 0;
  }
};
