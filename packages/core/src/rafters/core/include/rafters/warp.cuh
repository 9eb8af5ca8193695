// Scans, and reductions over aligned groups of LANES lanes. All 32 lanes call them; each gets its
// group's result, with the same bits.
#pragma once
#include <rafters/numeric.cuh>

namespace rafters {

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int warp_index() { return threadIdx.x / WARP; }
__device__ inline int warp_count() { return blockDim.x / WARP; }

// A barrier among some of a block's warps. Number 0 is that of `__syncthreads`, and there are 16.
template <int THREADS>
__device__ void await_threads(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Counts this warp at such a barrier, and goes on.
template <int THREADS>
__device__ void signal_threads(u32 barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Word i of lane j becomes word j of lane i, in each group of four lanes.
__device__ inline void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int bit = 1 + k / 2, low = k % 2 * (3 - bit), high = low + bit;
    const bool is_high = threadIdx.x & bit;
    const u32 taken = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[high], bit);
    words[low] = is_high ? taken : words[low];
    words[high] = is_high ? words[high] : taken;
  }
}

template <int LANES = WARP, class T>
__device__ T warp_sum(T value) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The sum over this lane and every STEP-th lane before it.
template <int STEP = 1>
__device__ u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (int distance = STEP; distance < WARP; distance *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
        : "+r"(value)
        : "r"(distance));
  }
  return value;
}

// `value` must not be NaN.
template <int LANES = WARP>
__device__ float warp_max(float value) {
  if constexpr (LANES == WARP) {
    // With the magnitude of negative floats inverted, floats order as integers do, and one
    // redux instruction replaces five shuffles.
    const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(value)))));
  } else {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) {
      value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
  }
}

}  // namespace rafters
