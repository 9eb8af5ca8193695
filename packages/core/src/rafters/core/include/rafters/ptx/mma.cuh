// Warp-level tensor core instructions (`mma.sync`, `ldmatrix`), from sm_80.
#pragma once
#include <rafters/ptx/sync.cuh>

namespace rafters {

// d += a b, for a of 16 x 16 and b of 16 x 8. Products are exact, and sums are float32, truncated.
// Lane 4 g + t holds rows g and g + 8 of a and d, so a quad's values mix with no other's:
//
//   a[0]: row g, k = 2t, 2t + 1     a[2]: row g, k = 2t + 8, 2t + 9     a[1], a[3]: row g + 8
//   b0: column g, k = 2t, 2t + 1    b1: column g, k = 2t + 8, 2t + 9
//   d[0], d[1]: row g, columns 2t, 2t + 1                               d[2], d[3]: row g + 8
//
// T = float means TF32, which ignores the last 13 bits. k then ends at 8, and a word holds k = t or
// k = t + 4.
template <class T>
__device__ void mma_sync(float* d, const u32* a, u32 b0, u32 b1) {
#define RAFTERS_MMA(K, TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k" K ".row.col.f32." TYPE "." TYPE              \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, float>) {
    RAFTERS_MMA("8", "tf32");
  } else if constexpr (is_same<T, f16>) {
    RAFTERS_MMA("16", "f16");
  } else {
    RAFTERS_MMA("16", "bf16");
  }
#undef RAFTERS_MMA
}

// Reads four 8 x 8 matrices of 16-bit values. Lane l gives the shared address of row l % 8 of
// matrix l / 8, and lane 4 g + t gets rows 2t and 2t + 1 of each one's column g.
__device__ inline void ldmatrix_trans(u32 (&pairs)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

// The same without transposing.
__device__ inline void ldmatrix(u32 (&pairs)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

// Writes four such matrices, held as an accumulator holds them (sm_90). Addresses are as above.
__device__ inline void stmatrix(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Word i of lane j becomes word j of lane i, in each quad. That turns an accumulator's layout into
// 16 adjacent bytes per lane.
__device__ inline void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int bit = 1 + k / 2, low = k % 2 * (3 - bit), high = low + bit;
    const bool is_high = threadIdx.x & bit;
    const u32 taken = __shfl_xor_sync(FULL_MASK, is_high ? words[low] : words[high], bit);
    words[low] = is_high ? taken : words[low];
    words[high] = is_high ? words[high] : taken;
  }
}

}  // namespace rafters
