// The form in which split.cu leaves a float32 operand for wgmma.cu, and which sums of it are sure.
//
// A line is scaled by a power of four that puts its largest value between 2^13 and 2^15. Each value
// then is high + low / LOW_SCALE, both float16, to within 2^-23 of itself. HALF_RUN high halves
// alternate with their low ones.
#pragma once
#include "leaders.cuh"

namespace matmul {

constexpr int HALF_RUN = 32;
constexpr float LOW_SCALE = 2048;

// A scaled value below FAINT keeps too few bits, and loses up to four of LOSS_UNIT. Each of those
// moves a product by less than 2^-23, which is a rounding error to a sum of SAFE_SUM or more.
constexpr float FAINT = 0x1p-13f, LOSS_UNIT = 0x1p-38f, SAFE_SUM = 2;

// Tensor cores cut the terms that they add to a far larger one. If those have one sign, the cuts
// add up. So a sum of such lines is suspect if the product of their peaks is over PEAK_SHARE of it,
// and if what their other values would give falls short of it by EXCESS.
//
// Those others are a line's total, less a part that grows to all of it where the total is only
// FEW_PEAKS times the peak. The constants are fitted to errors on heavy-tailed data.
constexpr float PEAK_SHARE = 0.25f, EXCESS = 0.35f, FEW_PEAKS = 12, ONE_SIGNED = 0.25f;

using Window = Pack<bf16, 2>;

// A sum between the products of two lines' ends is suspect. `lean` is the mean sign of the values.
__device__ inline Window dwarfed_sums(float peak, float mean, float lean, float depth) {
  const float total = mean * depth, few = FEW_PEAKS * peak;
  const float others = fmaxf(total - few * few * reciprocal(total), 0);
  const float most = fabsf(lean) >= ONE_SIGNED ? peak * rsqrtf(PEAK_SHARE) : 0;
  return Window::from({others * rsqrtf(depth * (1 - EXCESS)), most});
}

struct alignas(16) LineScale {
  // Its square undoes the scaling. The product of two is never subnormal or infinite. It is NaN for
  // a line that is not finite.
  float root;
  u32 loss;  // of its faint values, in whole units, so that the order of their sum does not matter
  Window dwarfed;
  float size;  // as leaders.cuh has it
};

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// Two lines have suspect sums only if the product of their openings is over 1.
__device__ inline float opening(LineScale line) {
  return line.dwarfed[1] > 0 ? 1.01f * line.dwarfed[1] * reciprocal(line.dwarfed[0]) : 0;
}

// An element of the result from its scaled sum, or NaN where only repair.cu can tell.
__device__ inline float unscaled(float sum, LineScale row, LineScale column) {
  const float root = row.root * column.root, magnitude = fabsf(sum);
  const float loss = float(row.loss) + float(column.loss);
  const bool is_dwarfed = (magnitude > row.dwarfed[0] * column.dwarfed[0]) &
                          (magnitude < row.dwarfed[1] * column.dwarfed[1]);
  return (magnitude >= SAFE_SUM * loss) & !is_dwarfed ? sum * root * root : not_a_number();
}

}  // namespace matmul
