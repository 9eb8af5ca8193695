// How a consumer warp of wgmma.cu accumulates a 16-bit or a TF32 product.
//
// Tensor cores truncate their accumulator. So in a very long sum, each segment of K goes to a
// `partial` one, which is then promoted: added to the `result` on the CUDA cores.
#pragma once
#include "accumulator_tile.cuh"

// Its methods are those of `SplitAccumulators`.
struct PlainAccumulators {
  static constexpr int UNROLL = 1;
  Acc result, partial;

  __device__ PlainAccumulators() {
    if constexpr (SEGMENT > 0) result = {};
  }

  // Returns once the `wgmma`s of the stage before are done.
  template <class A, class B>
  __device__ void mma_stage(A a, B b, bool accumulate, int) {
    Acc& sum = SEGMENT > 0 ? partial : result;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < SWIZZLE_BYTES / WGMMA_K_BYTES; ++i) {
      wgmma<Element>(sum, a.k_step(i), b.k_step(i), accumulate || i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  __device__ void end_segment(bool, void*) {
    (SEGMENT > 0 ? partial : result).fence_operands();
    if constexpr (SEGMENT > 0) {
#pragma unroll
      for (int i = 0; i < Acc::SIZE; ++i) result[i] += partial[i];
    }
  }

  __device__ void finish(bool is_first, void* buffer, u32) { end_segment(is_first, buffer); }
};
