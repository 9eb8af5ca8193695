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

// A scaled value below FAINT keeps too few bits, and loses up to four of LOSS_UNIT. Each of those
// moves a product by less than 2^-23, which is a rounding error to a sum of SAFE_SUM or more.
constexpr float FAINT = 0x1p-13f, LOSS_UNIT = 0x1p-38f, SAFE_SUM = 2;

struct alignas(8) LineScale {
  // Its square undoes the scaling. The product of two is never subnormal or infinite. It is NaN for
  // a line that is not finite.
  float root;
  u32 loss;  // of its faint values, in whole units, so that the order of their sum does not matter
};

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// An element of the result from its scaled sum, or NaN where only repair.cu can tell.
__device__ inline float unscaled(float sum, LineScale row, LineScale column) {
  const float root = row.root * column.root;
  const float loss = float(row.loss) + float(column.loss);
  return fabsf(sum) >= SAFE_SUM * loss ? sum * root * root : not_a_number();
}

}  // namespace matmul
