// The form in which split.cu leaves a float32 operand for wgmma.cu.
//
// A line is scaled by a power of four that puts its largest value between 2^13 and 2^15. Each value
// then is high + low / LOW_SCALE, both float16, to within 2^-23 of itself. HALF_RUN high halves
// alternate with their low ones.
#pragma once
#include "matrices.cuh"

namespace matmul {

constexpr int HALF_RUN = 32;
constexpr float LOW_SCALE = 2048;

// A scaled value below this keeps too few bits. It moves a product by less than 2^-20, which is a
// rounding error to a sum of SAFE_SUM or more.
constexpr float FAINT = 0x1p-13f;
constexpr float SAFE_SUM = 16;

struct alignas(8) LineScale {
  // Its square undoes the scaling. The product of two is never subnormal or infinite. It is NaN for
  // a line that is not finite.
  float root;
  u32 faint_values;
};

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// An element of the result from its scaled sum, or NaN where only repair.cu can tell.
__device__ inline float unscaled(float sum, LineScale row, LineScale column) {
  const float root = row.root * column.root;
  const float faint_values = float(row.faint_values) + float(column.faint_values);
  return fabsf(sum) >= SAFE_SUM * faint_values ? sum * root * root : not_a_number();
}

}  // namespace matmul
