// The order of scores, as integers.
//
//   level   0   1      ...   ZERO     ...   TOP - 1   TOP
//   score       -inf         -0, +0         +inf      any NaN
//
// A key is the level, mirrored if the largest scores win: a lower key is always better. An entry
// holds a key above a column, so a row's entries are distinct, and the k lowest are the answer.
//
// Settings:
//   Score     the type read
//   LARGEST   whether the largest scores win
#pragma once
#include <rafters/numeric.cuh>

using namespace rafters;
using namespace config;

constexpr int MANTISSA_BITS = is_same<Score, float> ? 23 : is_same<Score, f16> ? 10 : 7;
constexpr u32 SIGN = 1u << (8 * sizeof(Score) - 1);
constexpr u32 INF = (SIGN - 1) >> MANTISSA_BITS << MANTISSA_BITS;
constexpr u32 ZERO = INF + 1;
constexpr u32 TOP = 2 * ZERO;

constexpr u32 NO_KEY = ~0u;      // above every key
constexpr u64 NO_ENTRY = ~0ull;  // above every entry

// From a level to its key, and back.
__device__ inline u32 mirrored(u32 level) { return LARGEST ? TOP - level : level; }

// Ignores the upper half of a 16-bit score's word.
__device__ inline u32 key_of_bits(u32 bits) {
  const u32 magnitude = bits & (SIGN - 1);
  const u32 key = bool(bits & SIGN) == LARGEST ? ZERO + magnitude : ZERO - magnitude;
  return magnitude > INF ? mirrored(TOP) : key;
}

// Levels 0 and TOP give a NaN.
__device__ inline u32 bits_of_level(u32 level) {
  return level >= ZERO ? level - ZERO : SIGN | (ZERO - level);
}

// Whether only one pattern of bits has this key.
__device__ inline bool is_decodable(u32 key) { return key != ZERO && key != mirrored(TOP); }

__device__ inline u64 entry_of(u32 high, u32 low) { return u64(high) << 32 | low; }
__device__ inline u32 key_of(u64 entry) { return entry >> 32; }
__device__ inline u32 column_of(u64 entry) { return entry; }
__device__ inline u64 swapped(u64 entry) { return entry_of(column_of(entry), key_of(entry)); }
