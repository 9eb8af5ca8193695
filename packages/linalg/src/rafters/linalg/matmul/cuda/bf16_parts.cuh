// The split of float32 values into three bfloat16 parts, and which results then need repair.
//
// high + middle + low is the value itself, unless that is not finite, rounds up to infinity, or has
// bits below bfloat16's least subnormal. The first two give NaN, which repair.cu then finds.
#pragma once
#include "outliers.cuh"

enum { HIGH, MIDDLE, LOW, PARTS };

// The parts of values from LEAST_EXACT on, and the products of those, are normal numbers.
constexpr float LEAST_EXACT = 0x1p-50f;

// The sum of a row's magnitudes. It is negative if the row has a value between 0 and LEAST_EXACT.
struct RowSum {
  float signed_sum;

  __device__ float sum() const { return fabsf(signed_sum); }
  __device__ bool has_tiny() const { return signed_sum < 0; }

  __device__ float weight(float inverse_k) const { return bulk_weight(sum(), inverse_k); }
};

// Whether underflow may show in a result. A value loses up to 2^-134, and a term a few 2^-149.
__device__ inline bool may_have_underflowed(float result, RowSum row, RowSum column, float k_size) {
  const float least_safe = fmaf(row.sum() + column.sum(), 0x1p-108f, k_size * 0x1p-120f);
  const bool has_terms = (row.sum() > 0) & (column.sum() > 0);
  return has_terms & (row.has_tiny() | column.has_tiny()) & (fabsf(result) < least_safe);
}

// Splits the values of a row, and gathers its `RowSum`.
class RowSplitter {
 public:
  // Each word gets one part of both values.
  __device__ void split(float x, float y, u32& high, u32& middle, u32& low) {
    sum = sum + fabsf(x) + fabsf(y);
    least = min(least, min(magnitude_key(x), magnitude_key(y)));
    high = take_part(x, y), middle = take_part(x, y), low = take_part(x, y);
  }

  // Over LANES neighbouring lanes.
  template <int LANES>
  __device__ RowSum row_sum() const {
    const u32 least_of_all = ~warp_max<LANES>(~least);
    const float total = warp_sum<LANES>(sum);
    return {least_of_all < magnitude_key(LEAST_EXACT) ? -total : total};
  }

 private:
  float sum = 0;
  u32 least = ~0u;

  __device__ static u32 take_part(float& x, float& y) {
    const auto part = Pack<bf16, 2>::from({x, y});
    x -= part[0], y -= part[1];
    return part.words[0];
  }
};
