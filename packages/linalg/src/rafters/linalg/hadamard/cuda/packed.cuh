// `Packed` is a `Pack` of any length: more elements than one access moves, as they lie in memory.
#pragma once

constexpr u32 SIGN_BITS = 0x80008000;  // of two 16-bit floats; as a value, two times -0

template <class T>
__device__ float as_float(T x) {
  if constexpr (is_same<T, f16> || is_same<T, bf16>) {
    return Pack<T, 1>{x.bits}[0];
  } else {
    return float(x);
  }
}

template <class T, int N>
struct Packed {
  static constexpr int PER_WORD = 4 / sizeof(T);
  static constexpr int WORDS = (N + PER_WORD - 1) / PER_WORD;

  u32 words[WORDS];

  __device__ static Packed from(const float (&values)[N]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      float word[PER_WORD];
#pragma unroll
      for (int j = 0; j < PER_WORD; ++j) word[j] = values[(i * PER_WORD + j) % N];
      packed.words[i] = Pack<T, PER_WORD>::from(word).words[0];
    }
    return packed;
  }

  __device__ float operator[](int i) const {
    return Pack<T, PER_WORD>{words[i / PER_WORD]}[i % PER_WORD];
  }

  // Calls must come in ascending order of `first`.
  template <int PACK>
  __device__ void set(int first, const Pack<T, PACK>& pack) {
    u32* w = words + first / PER_WORD;
#pragma unroll
    for (int i = 0; i < pack.WORDS; ++i) {
      w[i] = first % PER_WORD ? __byte_perm(w[i], pack.words[i], 0x5410) : pack.words[i];
    }
  }

  template <int PACK>
  __device__ Pack<T, PACK> get(int first) const {
    Pack<T, PACK> pack;
#pragma unroll
    for (int i = 0; i < pack.WORDS; ++i) {
      pack.words[i] = words[first / PER_WORD + i] >> (first % PER_WORD * 8 * sizeof(T));
    }
    return pack;
  }

  __device__ void multiply(const Packed& other) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (is_same<T, float>) {
        words[i] = __float_as_uint((*this)[i] * other[i]);
      } else if constexpr (is_same<T, f16>) {
        asm("mul.f16x2 %0, %0, %1;" : "+r"(words[i]) : "r"(other.words[i]));
      } else {  // sm_80 has no plain product of bfloat16
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(words[i]) : "r"(other.words[i]), "r"(SIGN_BITS));
      }
    }
  }
};
