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

// The position of the highest set bit.
__device__ inline u32 bfind(u32 x) {
  asm("bfind.u32 %0, %1;" : "=r"(x) : "r"(x));
  return x;
}

}  // namespace rafters
