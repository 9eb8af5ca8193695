// The online softmax's partial, with the further sums that entropy and label smoothing need.
// reference.py defines them. Every merge has a fixed order, so a row's threads get the same bits.
#pragma once
#include "logit.cuh"

constexpr int MAX_WARPS = 16;  // of a block

struct alignas(16) Partial {
  float row_max = -FLOAT_MAX, row_sum = 0;
  float moment = 0;  // in terms of `half_difference`, which cannot overflow
  float weight_sum = 0;

  __device__ void raise_max(float new_max, const Scale& scale) {
    const float half = Scale::half_difference(row_max, new_max);
    const float factor = scale.exp_shifted(row_max, new_max);
    if (ENTROPY) moment = factor * moment + factor * half * row_sum;
    if (SMOOTHS) moment += weight_sum * half;
    row_sum *= factor, row_max = new_max;
  }

  // A capped logit of at most `row_max`. If it is -inf, it adds nothing to the entropy.
  __device__ void add(float z, float weight, const Scale& scale) {
    const float half = Scale::half_difference(z, row_max), term = scale.exp_shifted(z, row_max);
    row_sum += term;
    if (ENTROPY) moment = fmaf(term, fmaxf(half, -FLOAT_MAX), moment);
    if (SMOOTHS) moment = fmaf(weight, half, moment), weight_sum += weight;
  }

  // One with the same `row_max`.
  __device__ void add(const Partial& other) {
    row_sum += other.row_sum;
    if (ENTROPY || SMOOTHS) moment += other.moment;
    if (SMOOTHS) weight_sum += other.weight_sum;
  }

  __device__ void merge(Partial other, const Scale& scale) {
    raise_max(fmaxf(row_max, other.row_max), scale);
    other.raise_max(row_max, scale);
    add(other);
  }

  // Over the LANES of a warp that share a row.
  __device__ void warp_reduce(const Scale& scale) {
    raise_max(warp_max<LANES>(row_max), scale);
    row_sum = warp_sum<LANES>(row_sum);
    if (ENTROPY || SMOOTHS) moment = warp_sum<LANES>(moment);
    if (SMOOTHS) weight_sum = warp_sum<LANES>(weight_sum);
  }
};

// Merges the partials of the warps that share a row: those of a block, or of a cluster.
struct WarpPartials {
  Partial* partials;
  Mbarrier* arrived;

  __device__ WarpPartials() {
    __shared__ uint4 memory[CLUSTER * MAX_WARPS];
    __shared__ Mbarrier barrier;
    partials = reinterpret_cast<Partial*>(memory), arrived = &barrier;
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) barrier.init(1);
      cluster_arrive();
    }
  }

  __device__ Partial merged(const Partial& own, const Scale& scale) const {
    const int count = CLUSTER * warp_count();
    if constexpr (CLUSTER > 1) {
      cluster_wait();  // every block's mbarrier is now initialized
      if (threadIdx.x == 0) arrived->arrive_expect_tx(count * sizeof(Partial));
      auto* slot = reinterpret_cast<uint4*>(partials) + blockIdx.x % CLUSTER * warp_count();
      const uint4 bits = reinterpret_cast<const uint4&>(own);
      if (lane_index() < CLUSTER) st_async(lane_index(), slot + warp_index(), bits, arrived);
      arrived->wait(0);
    } else {
      if (lane_index() == 0) partials[warp_index()] = own;
      __syncthreads();
    }
    Partial all = lane_index() < count ? partials[lane_index()] : Partial();
#pragma unroll 1
    for (int i = lane_index() + WARP; CLUSTER > 2 && i < count; i += WARP) {
      all.merge(partials[i], scale);
    }
    all.warp_reduce(scale);
    return all;
  }
};
