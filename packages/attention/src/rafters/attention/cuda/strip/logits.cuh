// From scores to probabilities. All kernels round a logit alike, so that the backward finds a huge
// one equal to its lse.
#pragma once
#include "bias.cuh"

// Scales a score, but leaves out the `folded_scale`.
__device__ inline float unbiased_logit(float score, const Operands& arguments) {
  return FOLD_SCALE ? score : __fmul_rn(score, arguments.scale);
}

// The same with the bias, whose entry `bias()` reads.
template <class ReadBias>
__device__ float logit_of(float score, const Operands& arguments, ReadBias bias) {
  if constexpr (BIASED) return fmaf(score, arguments.scale, bias());
  return unbiased_logit(score, arguments);
}

// With FOLD_SCALE the scale is positive, and is applied in the exponent's FMA.
__device__ inline float folded_scale(const Operands& arguments) {
  return FOLD_SCALE ? arguments.scale : 1;
}

// Of e^(logit - lse), in base 2. The difference comes first, as it is exact where it matters. For
// that, a folded scale must be a power of two.
__device__ inline float exponent_of(float logit, float lse, const Operands& arguments) {
  return fmaf(logit, folded_scale(arguments), -lse) * float(LOG2_E);
}

__device__ inline float probability(float logit, float lse, const Operands& arguments) {
  return ex2_approx(exponent_of(logit, lse, arguments));
}
