// Finds the outliers of a float32 product: the few elements whose rows of A and B outweigh the
// rest.
//
// An element's error grows with the product of its two rows' norms. Among many elements of like
// weight, both the largest error and the largest value are steady. Among a few they are luck, and
// any float32 sum may then be worse than cuBLAS's. So outliers are computed again in float64.
//
// The elements fall into 32 groups, one for each lane. The least of the groups' largest weights is
// reached by at least 31 elements, and an outlier's norms are over 1.5 times as large as that.
#pragma once
#include "gemm.cuh"

// About the square root of a row's norm, so that a product of two stays in range. It is estimated
// from the largest and the mean magnitude, and is 0 for a row that is not finite.
__device__ inline float row_weight(float amax, float mean, float k_size) {
  const float of_bulk = sqrt_approx(mean) * sqrt_approx(sqrt_approx(k_size));
  return mean <= FLOAT_MAX ? fmaxf(sqrt_approx(amax), of_bulk) : 0;
}

// The same from the sum of the magnitudes alone. A product of two is the square root of 4 times the
// sum that two such rows have if their signs agree. So a result exceeds that only if a few terms
// dwarf its others. Where these weights are used, the root of a result counts as a weight too.
__device__ inline float bulk_weight(float sum, float inverse_k) {
  return sqrt_approx(sum <= FLOAT_MAX ? sum : 0) * sqrt_approx(2 * sqrt_approx(inverse_k));
}

// Given the largest weight among each lane's rows of A and of B in a tile: the largest weight of
// the lane's elements in the tile's heaviest row and column.
__device__ inline float group_weight(float row, float column) {
  return fmaxf(row * warp_max(column), column * warp_max(row));
}

// The weight that an outlier exceeds.
__device__ inline float outlier_threshold(float group_weight) {
  return -warp_max(-group_weight) * 1.2247f;  // the square root of 1.5
}
