// Number types, and `Pack`, a short vector of them. Every kernel gets this header. It includes no
// CUDA header: those take longer to compile than a whole kernel.
#pragma once

namespace rafters {

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  unsigned char bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool FIRST, class A, class B>
using conditional_t = typename conditional<FIRST, A, B>::type;

// The unsigned integer that is as wide as T.
template <class T>
using BitsOf = conditional_t<sizeof(T) == 2, u16, u32>;

constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr double LOG2_E = 1.4426950408889634;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// N consecutive elements, as one vectorized access moves them. They stay in 32-bit words, so a
// 16-bit element takes half a register.
template <class T, int N>
struct alignas(N * sizeof(T) < 4 ? 4 : N * sizeof(T)) Pack {
  static constexpr int SIZE = N;
  static constexpr int BYTES = N * sizeof(T);
  static constexpr int WORDS = (BYTES + 3) / 4;
  static_assert(BYTES <= 16 && (BYTES & (BYTES - 1)) == 0, "a pack is one access");

  u32 words[WORDS];

  // Rounds to nearest even.
  __device__ static Pack from(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (is_same<T, float>) {
        pack.words[i] = __float_as_uint(values[i]);
      } else {
        const float low = values[2 * i], high = values[N == 1 ? 0 : 2 * i + 1];
        if constexpr (is_same<T, f16>) {
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pack.words[i]) : "f"(high), "f"(low));
        } else {
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pack.words[i]) : "f"(high), "f"(low));
        }
      }
    }
    return pack;
  }

  __device__ static Pack filled(float value) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
    return from(values);
  }

  __device__ float operator[](int i) const {
    if constexpr (is_same<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (is_same<T, bf16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(words[i / 2] >> (i % 2 * 16))));
      return value;
    }
  }

  __device__ Pack<T, 1> element(int i) const {
    return {sizeof(T) == 4 ? words[i] : words[i / 2] >> (i % 2 * 16)};
  }

  // Element by element, two at a time for 16-bit types. A NaN loses to a number.
  __device__ Pack max(const Pack& other) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      if constexpr (is_same<T, float>) {
        pack.words[i] = __float_as_uint(fmaxf((*this)[i], other[i]));
      } else if constexpr (is_same<T, f16>) {
        asm("max.f16x2 %0, %1, %2;" : "=r"(pack.words[i]) : "r"(words[i]), "r"(other.words[i]));
      } else {
        asm("max.bf16x2 %0, %1, %2;" : "=r"(pack.words[i]) : "r"(words[i]), "r"(other.words[i]));
      }
    }
    return pack;
  }

  __device__ Pack abs() const {
    static_assert(is_same<T, f16> && N == 2);
    Pack pack;
    asm("abs.f16x2 %0, %1;" : "=r"(pack.words[0]) : "r"(words[0]));
    return pack;
  }

  // Hides the pack's history from the compiler, which then unpacks it again at its next use instead
  // of keeping the floats alive in twice the registers. ptxas sees through an empty asm statement,
  // but does not know that blockIdx.z is 0.
  __device__ void make_opaque() {
    if constexpr (sizeof(T) < 4) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] ^= blockIdx.z;
    }
  }
};

}  // namespace rafters
