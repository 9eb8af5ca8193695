// Two ways to deal scores into bins, best first. Scores that are too bad go to bin BINS.
#pragma once
#include "keys.cuh"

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

// Bins of one width from the score `best` to `worst`. They cost two multiply-adds a score, and do
// not crowd around zero. A score's key is its bin.
struct LinearScale {
  float best, worst, slope, offset;

  __device__ LinearScale(float best, float worst) : best(best), worst(worst) {
    slope = -__fdividef((BINS - 1.f) / BINS, fabsf(best - worst));
    offset = LARGEST ? -best * slope : 1 - best * slope;
  }

  __device__ bool is_usable() const { return slope < 0 && fabsf(offset) - slope <= FLOAT_MAX; }

  // Saturation takes a NaN to 0, with the largest scores. A subnormal number's bits are a count.
  __device__ u32 operator()(float score) const {
    const float depth = __saturatef(fmaf(score, slope, offset)), all = __uint_as_float(BINS);
    return __float_as_uint(LARGEST ? fmaf(depth, all, 0) : fmaf(depth, -all, all));
  }

  __device__ static u32 bin(u32 key) { return key; }
  __device__ static Range keys(u32 bin) { return {bin, bin}; }

  // The quick keys of a bin's scores, more or less.
  __device__ Range quick_keys(u32 bin) const {
    const float step = (worst - best) / (BINS - 1);
    const auto key = [&](float back) { return quick_key(worst - step * fmaxf(back, 0)); };
    return {bin ? key(BINS - 0.4f - bin) : 0,
            bin < BINS ? key(BINS - 1.6f - bin) : WORST_QUICK_KEY};
  }
};
