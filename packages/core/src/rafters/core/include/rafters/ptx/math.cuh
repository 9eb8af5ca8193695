// Arithmetic that takes one instruction.
#pragma once
#include <rafters/numeric.cuh>

namespace rafters {

// 2^x within 2 ulp. Subnormal results become 0.
__device__ inline float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// 1 / x within 1 ulp. x must be below 2^126.
__device__ inline float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

__device__ inline float sqrt_approx(float x) {
  asm("sqrt.approx.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

// Unlike `fmaxf`, NaN if either is.
__device__ inline float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// `predicate ? x : y`, which the compiler cannot turn into a branch or an index.
__device__ inline float select(bool predicate, float x, float y) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(x)
      : "f"(y), "r"(u32(predicate)));
  return x;
}

// The position of the highest set bit.
__device__ inline u32 bfind(u32 x) {
  asm("bfind.u32 %0, %1;" : "=r"(x) : "r"(x));
  return x;
}

// Division by a run-time constant, as a multiplication. Numerator times divisor is below 2^31.
struct SmallDivisor {
  u32 value, multiplier;

  __device__ static SmallDivisor of(u32 divisor) { return {divisor, 0x80000000u / divisor + 1}; }
  __device__ u32 divide(u32 numerator) const { return __umulhi(2 * numerator, multiplier); }
};

}  // namespace rafters
