// The operands of an `mma.sync` product, and two of its k-steps.
//
// float32 takes three TF32 products (Ootomo and Yokota). The tensor cores truncate their sums, so
// as a rule they accumulate only 16 terms, and the CUDA cores add those up (promotion).
#pragma once
#include <rafters/ptx/mma.cuh>

#include "operands.cuh"

constexpr bool IS_FLOAT = is_same<T, float>;

// How a float32 product trades precision for instructions. Logits are always ROUNDED.
enum class Tf32 {
  ROUNDED,
  TRUNCATED,   // of the staged operand: see `Operand::truncated`
  UNPROMOTED,  // and the tensor cores keep the whole sum, which must be short
};

// Four words of an operand. In float32, as the sum of two TF32 numbers.
struct Operand {
  u32 high[4], low[4];

  // `zero` is a 0 that the compiler cannot see. Else it keeps both parts of every own token alive.
  __device__ Operand(u32 a, u32 b, u32 c, u32 d, u32 zero = 0) : high{a, b, c, d} {
    if constexpr (IS_FLOAT) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float whole = __uint_as_float(high[i]);
        high[i] = (high[i] + (0x1000 | zero)) & 0xffffe000;
        low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
      }
    }
  }

  // One instruction less for each word. The low part then has 13 bits, and loses the last two, so
  // the other operand must be rounded.
  __device__ static Operand truncated(const u32 (&words)[4]) {
    Operand x = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (int i = 0; i < 4 * IS_FLOAT; ++i) {
      // ptxas would drop a constant mask, as `mma` truncates too, and then copy each word twice.
      x.high[i] = words[i] & (0xffffe000 | blockIdx.z);
      x.low[i] = __float_as_uint(__uint_as_float(words[i]) - __uint_as_float(x.high[i]));
    }
    return x;
  }
};

// With the operands swapped, OWNS_KEYS adds the same terms in the same order, so all kernels get
// the same bits for a logit.
__device__ inline void add_promoted(float (&sums)[4], const Operand (&a)[2], const Operand& b) {
  float part[4] = {};
  if constexpr (IS_FLOAT) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool a_is_low = i / 2 == OWNS_KEYS;
      const u32* words = (a_is_low ? b.high : b.low) + i % 2 * 2;
      mma_sync<T>(part, a_is_low ? a[i % 2].low : a[i % 2].high, words[0], words[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    mma_sync<T>(IS_FLOAT ? part : sums, a[i].high, b.high[2 * i], b.high[2 * i + 1]);
  }
  if constexpr (IS_FLOAT) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

// If UNPROMOTED, the products with a low part go to `corrections`, so that `sums` is truncated only
// once in a k-step. `add_corrections` completes it.
template <Tf32 MODE>
__device__ void add_product(float (&sums)[4], float (&corrections)[4], const Operand (&a)[2],
                            const u32 (&words)[4]) {
  const Operand b = MODE == Tf32::ROUNDED ? Operand(words[0], words[1], words[2], words[3])
                                          : Operand::truncated(words);
  if constexpr (IS_FLOAT && MODE == Tf32::UNPROMOTED) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      mma_sync<T>(corrections, a[i].low, b.high[2 * i], b.high[2 * i + 1]);
      mma_sync<T>(sums, a[i].high, b.high[2 * i], b.high[2 * i + 1]);
      mma_sync<T>(corrections, a[i].high, b.low[2 * i], b.low[2 * i + 1]);
    }
  } else {
    add_promoted(sums, a, b);
  }
}

template <Tf32 MODE, int N>
__device__ void add_corrections(float (&sums)[N][4], const float (&corrections)[N][4]) {
  if constexpr (IS_FLOAT && MODE == Tf32::UNPROMOTED) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) sums[i / 4][i % 4] += corrections[i / 4][i % 4];
  }
}
