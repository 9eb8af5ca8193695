// The (row_max, row_sum) partials of an online softmax, and their reduction over a warp, a block or
// a cluster. Every merge has a fixed order, so all threads of a row get the same bits on every run.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/mbarrier.cuh>
#include <rafters/rows/reduce.cuh>

namespace rafters {

// Computes scale * (x - row_max) without overflow on the way. FP64 is for a scale that is too large
// or too small for float32 arithmetic.
template <bool FP64>
struct SoftmaxScale {
  double fp64;
  float fp32;
  float exp2_factor;  // 2 * log2(e) * scale

  // x - row_max can overflow where its product with a small scale would not. Half of it cannot, and
  // costs no extra instruction.
  __device__ static float half_difference(float x, float row_max) {
    return fmaf(x, 0.5f, -0.5f * row_max);
  }

  __device__ double shifted_fp64(float x, float row_max) const {
    return (double(x) - double(row_max)) * fp64;
  }

  __device__ float shifted(float x, float row_max) const {
    return FP64 ? float(shifted_fp64(x, row_max)) : half_difference(x, row_max) * (2 * fp32);
  }

  __device__ float exp_shifted(float x, float row_max) const {
    return ex2_approx(FP64 ? float(shifted_fp64(x, row_max) * LOG2_E)
                           : half_difference(x, row_max) * exp2_factor);
  }

  __device__ float times(float x) const { return FP64 ? float(x * fp64) : x * fp32; }
};

// Over some of a row's columns: the maximum, and the sum of exp(scale * (x - row_max)). Without
// HAS_MAX it is a plain sum, as a backward needs, and `row_max` stays 0.
template <class Scale, bool HAS_MAX>
struct alignas(8) RowPartial {
  static constexpr float LOWEST = HAS_MAX ? -FLOAT_MAX : 0.f;
  float row_max, row_sum;

  // Never 0, as `row_max` is never NaN. So zeroed memory shows which partials have not arrived.
  __device__ u64 encode() const {
    return u64(__float_as_uint(row_sum)) << 32 | ~__float_as_uint(row_max);
  }

  __device__ static RowPartial decode(u64 bits) {
    return {__uint_as_float(~u32(bits)), __uint_as_float(u32(bits >> 32))};
  }

  __device__ float rescaled_sum(const Scale& scale, float new_max) const {
    return HAS_MAX ? row_sum * scale.exp_shifted(row_max, new_max) : row_sum;
  }

  __device__ static RowPartial merge(const Scale& scale, RowPartial a, RowPartial b) {
    const float row_max = fmaxf(a.row_max, b.row_max);
    return {row_max, a.rescaled_sum(scale, row_max) + b.rescaled_sum(scale, row_max)};
  }

  // A warp merges `count` encoded partials.
  __device__ static RowPartial merge_all(const Scale& scale, const u64* partials, int count) {
    RowPartial own = {LOWEST, 0.f};
    if (lane_index() < count) own = decode(partials[lane_index()]);
    float row_max = own.row_max;
    if constexpr (HAS_MAX) {
#pragma unroll 1
      for (int i = lane_index() + WARP; i < count; i += WARP) {
        row_max = fmaxf(row_max, decode(partials[i]).row_max);
      }
      row_max = warp_max(row_max);
    }
    float row_sum = own.rescaled_sum(scale, row_max);
#pragma unroll 1
    for (int i = lane_index() + WARP; i < count; i += WARP) {
      row_sum += decode(partials[i]).rescaled_sum(scale, row_max);
    }
    return {row_max, warp_sum(row_sum)};
  }

  // Merges the partials of a block's warps. `smem` has a word for each warp.
  __device__ RowPartial block_reduce(const Scale& scale, u64* smem) const {
    if (lane_index() == 0) smem[warp_index()] = encode();
    __syncthreads();
    return merge_all(scale, smem, min(warp_count(), WARP));
  }

  // The same for a cluster's `warps`, which each send their partial to every block. `thread` counts
  // through the cluster. `arrived.init(1)` and `cluster_arrive()` must come first.
  template <int CLUSTER>
  __device__ RowPartial cluster_reduce(const Scale& scale, u64* smem, Mbarrier& arrived, u32 thread,
                                       int warps) const {
    const u64 own = encode();
    cluster_wait();  // every block's mbarrier is now initialized
    if (threadIdx.x == 0) arrived.arrive_expect_tx(warps * sizeof(u64));
    if (lane_index() < CLUSTER) st_async(lane_index(), &smem[thread / WARP], own, &arrived);
    arrived.wait(0);
    return merge_all(scale, smem, warps);
  }

  // Merges a long stream of partials, in float64 so that rounding errors do not pile up.
  struct Running {
    float row_max = LOWEST;
    double row_sum = 0;

    __device__ void add(const Scale& scale, RowPartial partial) {
      if (HAS_MAX && partial.row_max > row_max) {
        if (row_sum != 0) row_sum *= exp(scale.shifted_fp64(row_max, partial.row_max));
        row_max = partial.row_max;
      }
      row_sum += partial.rescaled_sum(scale, row_max);
    }

    __device__ RowPartial result() const { return {row_max, float(row_sum)}; }
  };
};

}  // namespace rafters
