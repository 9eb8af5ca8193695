// Stages of Sylvester's transform. Each takes sums and differences along one bit of the index.
#pragma once
#include <rafters/warp.cuh>

#include "layout.cuh"
#include "packed.cuh"

namespace hadamard {

// Along those of the round's register bits that are in STAGES.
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

// Along bits FIRST to END - 1 of the lane.
template <int FIRST, int END, int N>
__device__ void lane_butterflies(float (&values)[N]) {
#pragma unroll
  for (int bit = FIRST; bit < END; ++bit) {
    const float sign = threadIdx.x >> bit & 1 ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = fmaf(sign, values[i], __shfl_xor_sync(ALL_LANES, values[i], 1 << bit));
    }
  }
}

// d += a b, for a of 16 x 16 and b of 16 x 8. Products are exact, and sums are float32.
// Lane 4 g + t holds rows g and g + 8 of a and d, so a quad's values mix with no other's:
//
//   a[0]: row g, k = 2t, 2t + 1     a[2]: row g, k = 2t + 8, 2t + 9     a[1], a[3]: row g + 8
//   b[0]: column g, k = 2t, 2t + 1  b[1]: column g, k = 2t + 8, 2t + 9
//   d[0], d[1]: row g, columns 2t, 2t + 1                               d[2], d[3]: row g + 8
__device__ inline void multiply_add(float* d, const u32* a, u32 b0, u32 b1) {
#define RAFTERS_MMA(TYPE)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<Source, f16>) {
    RAFTERS_MMA("f16");
  } else {
    RAFTERS_MMA("bf16");
  }
#undef RAFTERS_MMA
}

// Along bits 0 and 2 of the slot and bits 0 and 1 of the lane, in one product. That also applies a
// power-of-two factor, and converts to float32.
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
    multiply_add(values + slot, slots.words + slot / 8 * 4, pair, slot & 4 ? pair ^ MINUS : pair);
  }
}

}  // namespace hadamard
