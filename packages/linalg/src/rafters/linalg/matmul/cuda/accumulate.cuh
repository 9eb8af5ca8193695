// How a consumer of wgmma.cu accumulates one tile.
//
// Tensor cores truncate: each term to 25 bits below the largest, the accumulator among them, and
// then the result. So a `partial` accumulator is kept short, and promoted: added to the `result` on
// the CUDA cores. Promotion takes time from the tensor cores, even from another warp's.
//
// `mma_stage` issues a stage's `wgmma`s, and returns once those of the stage before are done. It is
// called UNROLL times in a row. `end_segment` follows every SEGMENT stages, after `wgmma_wait<0>`.
#pragma once
#include <rafters/pipeline.cuh>

#include "accumulator_tile.cuh"
#include "scaling.cuh"

using A = SmemDescriptor<A_MN_MAJOR>;
using B = SmemDescriptor<B_MN_MAJOR>;

constexpr int K_STEPS = SWIZZLE_BYTES / WGMMA_K_BYTES;

struct Segment {
  bool is_first, is_last;
  u32 buffers;  // the warp's store buffers, which are free until the last segment is over
};

struct PlainAccumulators {
  static constexpr int UNROLL = 1;
  Acc result, partial;

  __device__ PlainAccumulators() {
    if constexpr (SEGMENT > 0) result = {};
  }

  __device__ void mma_stage(A a, B b, bool accumulate, int) {
    Acc& sum = SEGMENT > 0 ? partial : result;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < K_STEPS; ++i) {
      wgmma<Element>(sum, a.k_step(i), b.k_step(i), accumulate || i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  __device__ void end_segment(Segment) {
    (SEGMENT > 0 ? partial : result).fence_operands();
    if constexpr (SEGMENT > 0) {
#pragma unroll
      for (int i = 0; i < Acc::SIZE; ++i) result[i] += partial[i];
    }
  }
};

// A stage holds two k-steps of high parts, then their low parts. High times high goes to `partial`,
// which is promoted every PROMOTE_STEPS. High times low goes to `cross`, whose truncation is too
// small to matter within a segment.
//
// If COMPENSATED, promotion is Kahan's summation, and takes three additions. Otherwise it takes
// one, and each segment's result is added to a third sum in shared memory.
struct SplitAccumulators {
  static constexpr int LOW = K_STEPS / 2, GROUP = PROMOTE_STEPS < LOW ? PROMOTE_STEPS : LOW;
  static constexpr int UNROLL = COMPENSATED ? PROMOTE_STEPS : PROMOTE_STEPS / GROUP;
  Acc result = {}, partial = {}, cross;

  __device__ void mma_stage(A a, B b, bool accumulate, int unrolled) {
#pragma unroll
    for (int first = 0; first < LOW; first += GROUP) {
      const int before = unrolled * LOW + first;
      const bool opens = before % PROMOTE_STEPS == 0;
      const bool closes = (before + GROUP) % PROMOTE_STEPS == 0;
      partial.fence_operands();
      wgmma_fence();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        wgmma<f16>(partial, a.k_step(i), b.k_step(i), COMPENSATED || !opens || i > first);
      }
      wgmma_commit();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        wgmma<f16>(cross, a.k_step(i), b.k_step(LOW + i), accumulate || i > 0);
        wgmma<f16>(cross, a.k_step(LOW + i), b.k_step(i));
      }
      wgmma_commit();
      wgmma_wait<1>();
      partial.fence_operands();
      if (closes) promote(before / PROMOTE_STEPS % 2 == 1);
    }
  }

  __device__ void end_segment(Segment segment) {
    cross.fence_operands();
    Acc& sum = COMPENSATED ? partial : result;
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) sum[i] = fmaf(cross[i], 1 / LOW_SCALE, sum[i]);
    if constexpr (COMPENSATED) {
      promote(false);
    } else {
      spill(segment);
    }
  }

 private:
  __device__ void promote(bool backwards) {
    if constexpr (COMPENSATED) return kahan_add<false>(result, partial, backwards);
#pragma unroll
    for (int n = 0; n < Acc::SIZE; ++n) {
      const int i = backwards ? Acc::SIZE - 1 - n : n;
      result[i] += partial[i];
    }
  }

  __device__ void spill(Segment segment) {
    auto* spilled_sums = static_cast<Pack<float, 4>*>(__cvta_shared_to_generic(segment.buffers));
    spilled_sums += lane_index();
    if (segment.is_first) {
      if (lane_index() == 0) tma_store_wait<0>();
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < Acc::SIZE; i += 4) {
        const auto spilled = spilled_sums[i / 4 * WARP];
#pragma unroll
        for (int j = 0; j < 4; ++j) result[i + j] += spilled[j];
      }
    }
    if (segment.is_last) return;
#pragma unroll
    for (int i = 0; i < Acc::SIZE; i += 4) {
      spilled_sums[i / 4 * WARP] =
          Pack<float, 4>::from({result[i], result[i + 1], result[i + 2], result[i + 3]});
    }
    result = {};
  }
};

using Accumulators = conditional_t<SPLIT, SplitAccumulators, PlainAccumulators>;
