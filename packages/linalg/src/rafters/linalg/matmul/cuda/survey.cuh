// What split.cu learns of each line before it scales it, and how a cluster pools that.
#pragma once
#include <rafters/cluster.cuh>

#include "matrices.cuh"

namespace matmul {

// A strip has a line for each lane. PATCH_LINES neighbouring lanes share their lines' depth.
constexpr int STRIP = WARP, DEPTH_LANES = PATCH_LINES;

struct alignas(16) Survey {
  u32 peak;    // the bits of the largest magnitude, so NaN is largest
  float mean;  // of the magnitudes
  float signs;

  // `weight` is one over the depth.
  template <int N>
  __device__ void add(const float (&values)[N], float weight) {
    float steps = 0;  // 0, 0.5 or 1 for each, in one instruction
#pragma unroll
    for (float value : values) {
      peak = max(peak, __float_as_uint(value) & 0x7fffffff);
      mean = fmaf(fabsf(value), weight, mean);
      steps += __saturatef(fmaf(value, 0x1p127f, 0.5f));
    }
    signs += 2 * steps - N;
  }

  __device__ void merge(const Survey& other) {
    peak = max(peak, other.peak), mean += other.mean, signs += other.signs;
  }
};

// Of two lanes `distance` apart, the first gets both `firsts` merged, and the other both `seconds`.
__device__ inline Survey traded(const Survey& first, const Survey& second, int distance) {
  const bool is_second = lane_index() & distance;
  Survey kept = is_second ? second : first;
  const Survey given = is_second ? first : second;
  kept.merge({__shfl_xor_sync(ALL_LANES, given.peak, distance),
              __shfl_xor_sync(ALL_LANES, given.mean, distance),
              __shfl_xor_sync(ALL_LANES, given.signs, distance)});
  return kept;
}

// From each thread's surveys to the cluster's, in a fixed order. Each lane of a block's first warp
// gets that of its line. A `cluster_wait` must follow, so that no block leaves while it is read.
__device__ inline Survey pooled(const Survey (&own)[PATCH_LINES], u32 blocks) {
  extern __shared__ Survey of_warps[][STRIP];
  const int lane = lane_index();
  Survey survey = traded(traded(own[0], own[1], 1), traded(own[2], own[3], 1), 2);
  of_warps[warp_index()][lane] = survey;
  __syncthreads();
  if (warp_index() == 0) {
#pragma unroll 4
    for (int warp = 1; warp < warp_count(); ++warp) survey.merge(of_warps[warp][lane]);
    of_warps[0][lane] = survey;
  }
  cluster_sync();
  if (warp_index() == 0) {
    survey = {};
#pragma unroll
    for (u32 rank = 0; rank < LARGEST_CLUSTER; ++rank) {
      const float* place = reinterpret_cast<float*>(&of_warps[0][lane]);
      const auto theirs = rank < blocks ? load_from_peer<4>(rank, place) : Pack<float, 4>{};
      survey.merge({theirs.words[0], theirs[1], theirs[2]});
    }
  }
  cluster_arrive();
  return survey;
}

}  // namespace matmul
