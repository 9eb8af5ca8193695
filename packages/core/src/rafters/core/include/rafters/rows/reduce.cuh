// Reductions and scans over a warp, or over aligned groups of LANES of its lanes. All 32 lanes must
// call them, and all lanes of a group get the same bits.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/sync.cuh>

namespace rafters {

template <int LANES = WARP, class T, class Op>
__device__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) {
    value = op(value, __shfl_xor_sync(FULL_MASK, value, step));
  }
  return value;
}

template <int LANES = WARP, class T>
__device__ T warp_sum(T value) {
  return warp_reduce<LANES>(value, [](T a, T b) { return a + b; });
}

template <int LANES = WARP>
__device__ u32 warp_max(u32 value) {
  if constexpr (LANES == WARP) return __reduce_max_sync(FULL_MASK, value);
  return warp_reduce<LANES>(value, [](u32 a, u32 b) { return max(a, b); });
}

// `value` must not be NaN. With the magnitude bits of negative floats inverted, floats order as
// integers do, so for a whole warp one `redux` instruction replaces five shuffles.
template <int LANES = WARP>
__device__ float warp_max(float value) {
  if (LANES < WARP) return warp_reduce<LANES>(value, [](float a, float b) { return fmaxf(a, b); });
  const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(flip(__reduce_max_sync(FULL_MASK, flip(__float_as_int(value)))));
}

// Reduces N values over N lanes in N - 1 shuffles, and gives lane i the result of value i % N. Each
// step halves the values that a lane is left with.
template <int N, class Op>
__device__ float warp_reduce_scatter(float (&values)[N], Op op) {
#pragma unroll
  for (int step = N / 2; step > 0; step /= 2) {
    const bool is_upper = lane_index() & step;
#pragma unroll
    for (int j = 0; j < step; ++j) {
      const float sent = select(is_upper, values[j], values[j + step]);
      const float kept = select(is_upper, values[j + step], values[j]);
      values[j] = op(kept, __shfl_xor_sync(FULL_MASK, sent, step));
    }
  }
  return values[0];
}

// The sum over this lane and every STEP-th lane before it.
template <int STEP = 1>
__device__ u32 warp_inclusive_sum(u32 value) {
#pragma unroll
  for (int distance = STEP; distance < WARP; distance *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

}  // namespace rafters
