// Finds the leaders of a float32 product: the few elements whose lines outweigh the rest.
//
// An element's error goes with the sizes of its two lines. Among many of like size, the largest
// error and the largest value are both steady. Among a few they are luck, and any float32 sum may
// then lose to cuBLAS's. So leaders are summed in float64.
//
// The crowd is 32 groups of elements, a lane for each. The largest of each group give a size that
// at least 31 elements reach, and a leader is over 1.5 times that.
#pragma once
#include "matrices.cuh"

namespace matmul {

__device__ inline float rough_root(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// About the root of a line's norm, so that a product of two is in range. It comes from the largest
// and the mean magnitude, and is 0 for a line that is not finite.
__device__ inline float line_size(float peak, float mean, float depth) {
  const float of_bulk = rough_root(mean) * rough_root(rough_root(depth));
  return mean <= FLOAT_MAX ? fmaxf(rough_root(peak), of_bulk) : 0;
}

// Given the largest size among each lane's rows and columns of a tile, the lane's largest element
// in the tile's largest column and row.
__device__ inline float largest_of_group(float row, float column) {
  return fmaxf(row * warp_max(column), column * warp_max(row));
}

// The size that a leader exceeds.
__device__ inline float lead_over(float largest_of_group) {
  constexpr float ROOT_OF_LEAD = 1.2247f;
  return -warp_max(-largest_of_group) * ROOT_OF_LEAD;
}

}  // namespace matmul
