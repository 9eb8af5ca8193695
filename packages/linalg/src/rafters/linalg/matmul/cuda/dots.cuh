// Single elements of a float32 product, each summed in float64 by a whole warp. Latency bounds it.
#pragma once
#include "matrices.cuh"

namespace matmul {

// `a` and `b` start the two lines. A lane has LOADS of each under way.
template <int LOADS, class T>
__device__ float dot(const T* a, const T* b, const Product& product) {
  const i64 a_step = WARP * product.a.step, b_step = WARP * product.b.step;
  a += lane_index() * product.a.step, b += lane_index() * product.b.step;
  double sum = 0;
#pragma unroll 1
  for (i64 left = product.depth - lane_index(); left > 0; left -= LOADS * WARP) {
    float of_a[LOADS], of_b[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i, a += a_step, b += b_step) {
      const bool inside = i * WARP < left;
      of_a[i] = inside ? load<1>(a)[0] : 0, of_b[i] = inside ? load<1>(b)[0] : 0;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) sum = fma(double(of_a[i]), double(of_b[i]), sum);
  }
  return warp_sum(sum);
}

// The whole warp calls `visit(lane, bit)` for each bit that a lane has set.
template <class Visit>
__device__ void each_bit(u32 bits, Visit visit) {
  while (const u32 lanes = __ballot_sync(ALL_LANES, bits)) {
    const u32 lane = highest_bit(lanes), bit = highest_bit(__shfl_sync(ALL_LANES, bits, lane));
    visit(lane, bit);
    if (lane_index() == lane) bits ^= 1u << bit;
  }
}

}  // namespace matmul
