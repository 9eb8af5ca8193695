// Butterfly stages. Each takes sums and differences along one bit of the index.
#pragma once
#include <rafters/ptx/mma.cuh>
#include <rafters/rows/reduce.cuh>

#include "layout.cuh"
#include "packed.cuh"

// In registers, along those of the round's register bits that are in the mask STAGES.
template <class R, u32 STAGES>
__device__ void butterflies(float (&values)[R::SLOTS]) {
#pragma unroll
  for (int step = 1; step < R::SLOTS; step *= 2) {
#pragma unroll
    for (int i = 0; i < R::SLOTS; ++i) {
      if ((R::offset(step) & STAGES) && !(i & step)) {
        const float low = values[i], high = values[i + step];
        values[i] = low + high;
        values[i + step] = low - high;
      }
    }
  }
}

// By shuffles, along bits FIRST to END - 1 of the lane.
template <int FIRST, int END, int N>
__device__ void lane_butterflies(float (&values)[N]) {
#pragma unroll
  for (int bit = FIRST; bit < END; ++bit) {
    const float sign = threadIdx.x >> bit & 1 ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = fmaf(sign, values[i], __shfl_xor_sync(FULL_MASK, values[i], 1 << bit));
    }
  }
}

// Four stages in one `mma.sync`: bits 0 and 2 of the slot, and bits 0 and 1 of the lane. It also
// applies a power-of-two factor, and converts to float32.
template <int N>
__device__ void tensor_butterflies(float (&values)[N], const Packed<Source, N>& slots,
                                   float factor) {
  const u32 t = threadIdx.x % 4, g = lane_index() / 4;
  const float entry = __popc(t & g / 2) % 2 ? -factor : factor;
  const u32 pair = Packed<Source, 2>::from({entry, g % 2 ? -entry : entry}).words[0];
#pragma unroll
  for (int slot = 0; slot < N; slot += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[slot + i] = 0;
    mma_sync<Source>(values + slot, slots.words + slot / 8 * 4, pair,
                     slot & 4 ? pair ^ SIGN_BITS : pair);
  }
}
