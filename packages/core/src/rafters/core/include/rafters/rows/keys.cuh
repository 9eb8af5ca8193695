// Order-preserving integer keys of floats, for radix selection. A lower key is always better.
#pragma once
#include <rafters/rows/reduce.cuh>

namespace rafters {

constexpr u32 NO_KEY = ~0u;      // above every key
constexpr u64 NO_ENTRY = ~0ull;  // above every entry

// An entry is a key above a column. A row's entries are distinct, and its k lowest are its top k,
// with ties going to the lowest column.
__device__ inline u64 make_entry(u32 key, u32 column) { return u64(key) << 32 | column; }
__device__ inline u32 key_of(u64 entry) { return entry >> 32; }
__device__ inline u32 column_of(u64 entry) { return entry; }

// The keys from `low` through `high`.
struct KeyRange {
  u32 low, high;

  __device__ static KeyRange none() { return {NO_KEY, 0}; }
  __device__ void add(u32 key) { low = min(low, key), high = max(high, key); }

  __device__ KeyRange warp_union() const {
    return {__reduce_min_sync(FULL_MASK, low), __reduce_max_sync(FULL_MASK, high)};
  }
};

//   ordinal   0   1      ...   ZERO     ...   MAX - 1   MAX
//   score         -inf         -0, +0         +inf      any NaN
//
// A key is the ordinal, reversed if the LARGEST scores win.
template <class Score, bool LARGEST>
struct OrderedKeys {
  static constexpr int MANTISSA_BITS = is_same<Score, float> ? 23 : is_same<Score, f16> ? 10 : 7;
  static constexpr u32 SIGN = 1u << (8 * sizeof(Score) - 1);
  static constexpr u32 INF = (SIGN - 1) >> MANTISSA_BITS << MANTISSA_BITS;
  static constexpr u32 ZERO = INF + 1, MAX = 2 * ZERO, NAN_KEY = LARGEST ? 0 : MAX;
  static constexpr u32 MAX_FAST = (NO_KEY - 1) >> (23 - MANTISSA_BITS);

  // Ignores the upper half of a 16-bit score's word.
  __device__ static u32 from_bits(u32 bits) {
    const u32 magnitude = bits & (SIGN - 1);
    const u32 key = bool(bits & SIGN) == LARGEST ? ZERO + magnitude : ZERO - magnitude;
    return magnitude > INF ? NAN_KEY : key;
  }

  // Ordinals 0 and MAX give a NaN.
  __device__ static u32 ordinal_to_bits(u32 ordinal) {
    return ordinal >= ZERO ? ordinal - ZERO : SIGN | (ZERO - ordinal);
  }

  __device__ static u32 to_bits(u32 key) { return ordinal_to_bits(LARGEST ? MAX - key : key); }

  // Whether `to_bits` restores the score: zeros and NaNs each share one key.
  __device__ static bool is_invertible(u32 key) { return key != ZERO && key != NAN_KEY; }

  // Other keys, up to MAX_FAST, in the same order and at half the cost. Adding 0 turns -0 into +0,
  // and any NaN into 0x7fffffff.
  __device__ static u32 fast(float score) {
    const int bits = __float_as_int(score + 0.f);
    const u32 key = LARGEST ? bits ^ (~(bits >> 31) & 0x7fffffff) : bits ^ (bits >> 31 | 1u << 31);
    return sizeof(Score) == 4 ? key - !LARGEST : key >> (23 - MANTISSA_BITS);
  }
};

}  // namespace rafters
