// COUNT histogram bins of equal width, from the score `best` to `worst`. A score's bin costs two
// multiply-adds, and unlike a key's leading bits the bins do not bunch up around zero. But they
// cannot tell all scores apart. Bin 0 takes all better scores too, and bin COUNT all worse ones.
#pragma once
#include "arguments.cuh"

template <u32 COUNT>
struct LinearBins {
  float best, worst, slope, offset;

  __device__ LinearBins(float best, float worst) : best(best), worst(worst) {
    slope = -__fdividef((COUNT - 1.f) / COUNT, fabsf(best - worst));
    offset = LARGEST ? -best * slope : 1 - best * slope;
  }

  __device__ bool is_usable() const { return slope < 0 && fabsf(offset) - slope <= FLOAT_MAX; }

  // A score's bin. Saturation puts NaN with the largest scores. The last multiply-add converts to
  // an integer: it yields a subnormal, whose bits count multiples of the smallest float.
  __device__ u32 operator()(float score) const {
    const float fraction = __saturatef(fmaf(score, slope, offset)), all = __uint_as_float(COUNT);
    return __float_as_uint(LARGEST ? fmaf(fraction, all, 0) : fmaf(fraction, -all, all));
  }

  // The inverse: the score in the middle of a bin, which may be fractional. It stops at `worst`.
  __device__ float score(float bin) const {
    return worst - (worst - best) * (1.f / (COUNT - 1)) * fmaxf(COUNT - 1 - bin, 0);
  }
};
