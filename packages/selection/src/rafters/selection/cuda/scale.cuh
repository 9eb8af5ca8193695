// Two ways for a census to deal scores into bins, best first. The hopeless go to bin BINS.
#pragma once
#include "linear.cuh"

constexpr u32 BINS = 256;

// Orders as `key_of_bits` does, at half its cost. The sum turns -0 into +0, and any NaN into
// 0x7fffffff.
__device__ inline u32 quick_key(float score) {
  const int bits = __float_as_int(score + 0.f);
  const u32 key = LARGEST ? bits ^ (~(bits >> 31) & 0x7fffffff) : bits ^ (bits >> 31 | 1u << 31);
  return sizeof(Score) == 4 ? key - !LARGEST : key >> (23 - MANTISSA_BITS);
}

constexpr u32 WORST_QUICK_KEY = (NO_KEY - 1) >> (23 - MANTISSA_BITS);

// The keys from `low` to `high`.
struct Range {
  u32 low, high;
};

// Bins over a range of keys, which can tell any two apart in the end. The worst key has the last
// bin to itself, so that a mask's value is found at once. The first bin takes all better keys too.
struct KeyScale {
  u32 high, shift;

  __device__ explicit KeyScale(Range range) : high(range.high) {
    const u32 reach = range.high - range.low;
    shift = max(24 - __clz(reach), 0);
    shift = min(shift + (reach > (BINS - 2) << shift), 24u);
  }

  __device__ u32 bin(u32 key) const {
    return key <= high ? (max(key, edge(0)) + (((BINS - 1) << shift) - high)) >> shift : BINS;
  }

  __device__ Range keys(u32 bin) const {
    return {bin ? edge(bin) : 0, bin == BINS - 1 ? high : edge(bin + 1) - 1};
  }

 private:
  __device__ u32 edge(u32 bin) const { return high - min(high, (BINS - 1 - bin) << shift); }
};

// Linear bins, each of which stands as its scores' key.
struct ScoreScale : LinearScale<BINS> {
  using LinearScale::LinearScale;

  __device__ static u32 bin(u32 key) { return key; }
  __device__ static Range keys(u32 bin) { return {bin, bin}; }

  // The quick keys of a bin's scores, more or less.
  __device__ Range quick_keys(u32 bin) const {
    const auto key = [&](float at) { return quick_key(Pack<Score, 1>::filled(score(at))[0]); };
    return {bin ? key(bin - 0.6f) : 0, bin < BINS ? key(bin + 0.6f) : WORST_QUICK_KEY};
  }
};
