// The statistics of each operand row that split.cu needs, and their reduction over a cluster.
#pragma once
#include <rafters/ptx/cluster.cuh>

#include "gemm.cuh"

// A strip has a row for each lane. K_LANES neighbouring lanes read the same rows at different k.
constexpr int STRIP = WARP, K_LANES = FRAGMENT_MN;

struct alignas(16) RowStats {
  u32 amax;     // the bits of the largest magnitude, so NaN is largest
  float mean;   // of the magnitudes
  float signs;  // their sum

  template <int N>
  __device__ void add(const float (&values)[N], float inverse_k) {
    float steps = 0;  // 0, 0.5 or 1 for a negative, zero or positive value, in one instruction
#pragma unroll
    for (float value : values) {
      amax = max(amax, __float_as_uint(value) & 0x7fffffff);
      mean = fmaf(fabsf(value), inverse_k, mean);
      steps += __saturatef(fmaf(value, 0x1p127f, 0.5f));
    }
    signs += 2 * steps - N;
  }

  __device__ void merge(const RowStats& other) {
    amax = max(amax, other.amax), mean += other.mean, signs += other.signs;
  }
};

// Of two lanes `distance` apart, the lower gets both lanes' `first` merged, and the other their
// `second`.
__device__ inline RowStats exchange_and_merge(const RowStats& first, const RowStats& second,
                                              int distance) {
  const bool is_second = lane_index() & distance;
  RowStats kept = is_second ? second : first;
  const RowStats given = is_second ? first : second;
  kept.merge({__shfl_xor_sync(FULL_MASK, given.amax, distance),
              __shfl_xor_sync(FULL_MASK, given.mean, distance),
              __shfl_xor_sync(FULL_MASK, given.signs, distance)});
  return kept;
}

// Reduces in a fixed order. Each lane of a block's first warp gets the statistics of its row. A
// `cluster_wait` must follow, so that no block exits while another reads its shared memory.
__device__ inline RowStats cluster_reduce(const RowStats (&own)[FRAGMENT_MN], u32 blocks) {
  extern __shared__ RowStats of_warps[][STRIP];
  const int lane = lane_index();
  RowStats stats = exchange_and_merge(exchange_and_merge(own[0], own[1], 1),
                                      exchange_and_merge(own[2], own[3], 1), 2);
  of_warps[warp_index()][lane] = stats;
  __syncthreads();
  if (warp_index() == 0) {
#pragma unroll 4
    for (int warp = 1; warp < warp_count(); ++warp) stats.merge(of_warps[warp][lane]);
    of_warps[0][lane] = stats;
  }
  cluster_sync();
  if (warp_index() == 0) {
    stats = {};
#pragma unroll
    for (u32 rank = 0; rank < LARGEST_CLUSTER; ++rank) {
      const float* address = reinterpret_cast<float*>(&of_warps[0][lane]);
      const auto theirs = rank < blocks ? ld_shared_cluster<4>(rank, address) : Pack<float, 4>{};
      stats.merge({theirs.words[0], theirs[1], theirs[2]});
    }
  }
  cluster_arrive();
  return stats;
}
