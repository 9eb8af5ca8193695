// What is computed for one logit. It serves any kernel's `Tensors` and `Arguments`.
#pragma once
#include <rafters/rows/partial.cuh>

using Scale = SoftmaxScale<false>;

__device__ inline float capped(float x, const auto& args) {
  return CAPPED ? args.softcap * tanhf(x * args.inverse_softcap) : x;
}

__device__ inline float class_weight(i64 column, const auto& tensors, const auto& args) {
  if constexpr (!WEIGHTED) return 1;
  return ld_global<1>(tensors.weight + (args.first_class + column) * args.weight_stride)[0];
}

// With d = (z - row_max) / temperature, the gradient of a capped logit z of class weight w is
// exp(d) (of_exp + of_moment d) + of_weight w, and at the target `of_target` more.
struct Coefficients {
  float of_exp, of_moment = 0, of_weight = 0, of_target;

  // `of(i)` is the gradient of the row's statistic i, in the order of reference.py.
  __device__ static Coefficients of_statistics(auto of, float scale) {
    Coefficients c;
    (SMOOTHS ? c.of_weight : c.of_moment) = of(3) * scale;
    c.of_exp = of(1) * scale + c.of_moment, c.of_target = of(2);
    return c;
  }

  // Of a logit before its cap.
  __device__ float gradient(float logit, float row_max, bool is_target, float weight,
                            const auto& args) const {
    const float z = capped(logit, args);
    float factor = of_exp, rest = is_target ? of_target : 0;
    // Below -128 the exponential is 0, and must not meet an infinity.
    if (ENTROPY) factor += of_moment * fmaxf(args.scale.shifted(z, row_max), -128);
    if (SMOOTHS) rest += of_weight * weight;
    const float of_capped = fmaf(args.scale.exp_shifted(z, row_max), factor, rest);
    const float tanh = z * args.inverse_softcap;
    return CAPPED ? of_capped * (1 - tanh * tanh) : of_capped;
  }
};
