// Single elements of a float32 product, each a float64 dot product by a whole warp. Bound by
// latency.
#pragma once
#include "gemm.cuh"

// `a` and `b` point to the two rows. A lane keeps LOADS loads of each in flight.
template <int LOADS, class T>
__device__ double dot(const T* a, const T* b, const Gemm& gemm, u32 matrix) {
  const i64 a_step = WARP * gemm.a.column, b_step = WARP * gemm.b.column;
  a += lane_index() * gemm.a.column, b += lane_index() * gemm.b.column;
  double sum = 0;
#pragma unroll 1
  for (i64 left = gemm.k_of(matrix) - lane_index(); left > 0; left -= LOADS * WARP) {
    float of_a[LOADS], of_b[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i, a += a_step, b += b_step) {
      const bool inside = i * WARP < left;
      of_a[i] = inside ? ld_global<1>(a)[0] : 0, of_b[i] = inside ? ld_global<1>(b)[0] : 0;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) sum = fma(double(of_a[i]), double(of_b[i]), sum);
  }
  return warp_sum(sum);
}

// The whole warp calls `visit(lane, bit)` for each bit that a lane has set.
template <class Visit>
__device__ void for_each_bit(u32 bits, Visit visit) {
  while (const u32 lanes = __ballot_sync(FULL_MASK, bits)) {
    const u32 lane = bfind(lanes), bit = bfind(__shfl_sync(FULL_MASK, bits, lane));
    visit(lane, bit);
    if (lane_index() == lane) bits ^= 1u << bit;
  }
}
