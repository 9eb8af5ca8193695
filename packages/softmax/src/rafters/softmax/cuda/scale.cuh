// scale * (x - max), without overflow on the way.
//
// Settings:
//   EXTREME   the scale is too large or too small for float32 arithmetic
#pragma once
#include "layout.cuh"

// x - max can overflow where its product with a small scale would not. The halves cannot, and
// cost no extra instruction.
__device__ inline float half_gap(float x, float max) { return fmaf(x, 0.5f, -0.5f * max); }

__device__ inline double wide_gap(const Scale& scale, float x, float max) {
  return (double(x) - double(max)) * scale.wide;
}

__device__ inline float gap(const Scale& scale, float x, float max) {
  return EXTREME ? float(wide_gap(scale, x, max)) : half_gap(x, max) * (2 * scale.narrow);
}

// exp(gap)
__device__ inline float weight(const Scale& scale, float x, float max) {
  return fast_exp2(EXTREME ? float(wide_gap(scale, x, max) * LOG2_E)
                           : half_gap(x, max) * scale.binary);
}

__device__ inline float scaled(const Scale& scale, float value) {
  return EXTREME ? float(value * scale.wide) : value * scale.narrow;
}
