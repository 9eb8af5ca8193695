// Compares the scores in a lane's registers with a key, without turning them into keys.
#pragma once
#include "arguments.cuh"

// Whether one instruction compares two scores of a pack of N.
template <int N>
constexpr bool COMPARES_PAIRS = N == 8 && (is_same<Score, f16> || __CUDA_ARCH__ >= 900);

// A bit for each score that is at most the one with these `bits`. A NaN never is. Where pairs are
// compared, the odd scores fill the mask's upper half, unless it is to be IN_ORDER.
template <bool IN_ORDER, int N, int COUNT>
__device__ u32 at_most(const Pack<Score, N> (&packs)[COUNT], u32 bits) {
  if constexpr (COMPARES_PAIRS<N>) {
    const u32 pair = bits * 0x10001u;
    u32 masks[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      u32 halves;
      const u32 word = packs[i / 4].words[i % 4];
      if constexpr (is_same<Score, f16>) {
        asm("set.le.u32.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(word), "r"(pair));
      } else {
        asm("set.le.u32.bf16x2 %0, %1, %2;" : "=r"(halves) : "r"(word), "r"(pair));
      }
      masks[IN_ORDER * i / 8] |= halves & (IN_ORDER ? 0x20001u << i % 8 * 2 : 0x10001u << i);
    }
    if (!IN_ORDER) return masks[0];
    return __byte_perm(masks[0], masks[1], 0x5410) | __byte_perm(masks[0], masks[1], 0x7632);
  } else {
    const float bound = Pack<Score, 1>{bits}[0];
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < N * COUNT; ++i) {
      asm("{ .reg .pred p; setp.le.f32 p, %1, %2; @p or.b32 %0, %0, %3; }"
          : "+r"(mask)
          : "f"(packs[i / N][i % N]), "f"(bound), "r"(1u << i));
    }
    return mask;
  }
}

// A bit for each score whose key is below `key`. Bits beyond the scores may be set too.
template <bool IN_ORDER, int N, int COUNT>
__device__ u32 keys_below(const Pack<Score, N> (&packs)[COUNT], u32 key) {
  const u32 ordinal = LARGEST ? Keys::MAX - min(key, Keys::MAX) : max(key, 1u) - 1;
  const u32 up_to =
      ordinal == Keys::MAX ? ~0u : at_most<IN_ORDER>(packs, Keys::ordinal_to_bits(ordinal));
  return LARGEST ? ~up_to : up_to;
}
