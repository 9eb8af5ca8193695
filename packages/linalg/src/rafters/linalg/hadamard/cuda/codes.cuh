// Quantisation to float8 or int8 codes with a scale, bit for bit as in reference.py.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/rows/reduce.cuh>

#include "packed.cuh"

// The larger magnitude, as bits. These order as integers do, with NaN above infinity.
__device__ inline u32 max_magnitude(u32 amax, float value) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(__uint_as_float(amax)), "f"(fabsf(value)));
  return __float_as_uint(larger);
}

// Correctly rounded division (Markstein's), without the tests for ranges that no scale reaches.
struct Divisor {
  float value, inverse;

  __device__ float divide(float x) const {
    const float estimate = __fmul_rn(x, inverse);
    return fmaf(-fmaf(estimate, value, -x), inverse, estimate);  // in this form, -0 keeps its sign
  }
};

template <class Code, bool POW2>
__device__ Divisor scale_of(u32 amax) {
  constexpr float LIMIT = is_same<Code, e4m3> ? 448 : 127;
  float scale = Divisor{LIMIT, 1 / LIMIT}.divide(fmaxf(__uint_as_float(amax), 1e-4f));
  if constexpr (POW2) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & ~0x7fffff);
  if (amax >= 0x7f800000) scale = __uint_as_float(0x7fc00000);
  const float estimate = rcp_approx(scale);
  return {scale, fmaf(estimate, fmaf(-scale, estimate, 1), estimate)};
}

// Rounds a magnitude of 448 at most to float8. Only sm_89 and later have an instruction for that.
__device__ inline u32 e4m3_bits(float x) {
  const float magnitude = fabsf(x);
  const u32 bits = __float_as_uint(magnitude);
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const u32 subnormal = __float_as_uint(magnitude + 0x1p14f) & 15;
  if (x != x) return 0x7f;
  return (magnitude < 0x1p-6f ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
}

// The codes of two quotients, in the low 16 bits. No quotient rounds past the limit.
template <class Code>
__device__ u32 code_pair(float low, float high) {
  if constexpr (is_same<Code, e4m3>) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return e4m3_bits(low) | e4m3_bits(high) << 8;
#endif
  } else {
    return __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40);
  }
}

template <class Code, int N>
__device__ Packed<Code, N> encode(const float (&quotients)[N]) {
  const auto pair = [&](int i) {
    return code_pair<Code>(quotients[i % N], quotients[(i + 1) % N]);
  };
  Packed<Code, N> codes;
#pragma unroll
  for (int i = 0; i < N; i += 4) codes.words[i / 4] = __byte_perm(pair(i), pair(i + 2), 0x5410);
  return codes;
}
