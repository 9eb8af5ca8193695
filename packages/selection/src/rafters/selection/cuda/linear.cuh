// Bins of one width, from the score `best` to `worst`. They cost two multiply-adds a score and do
// not crowd around zero, but cannot tell all scores apart. The first bin takes all better scores
// too, and bin COUNT those that are too bad.
#pragma once
#include "keys.cuh"

template <u32 COUNT>
struct LinearScale {
  float best, worst, slope, offset;

  __device__ LinearScale(float best, float worst) : best(best), worst(worst) {
    slope = -__fdividef((COUNT - 1.f) / COUNT, fabsf(best - worst));
    offset = LARGEST ? -best * slope : 1 - best * slope;
  }

  __device__ bool is_usable() const { return slope < 0 && fabsf(offset) - slope <= FLOAT_MAX; }

  // A score's bin. Saturation puts NaN with the largest, and a subnormal number's bits are a count.
  __device__ u32 operator()(float score) const {
    const float depth = __saturatef(fmaf(score, slope, offset)), all = __uint_as_float(COUNT);
    return __float_as_uint(LARGEST ? fmaf(depth, all, 0) : fmaf(depth, -all, all));
  }

  // The score in the middle of a bin, or between two; `worst` at the worst.
  __device__ float score(float bin) const {
    return worst - (worst - best) * (1.f / (COUNT - 1)) * fmaxf(COUNT - 1 - bin, 0);
  }
};
