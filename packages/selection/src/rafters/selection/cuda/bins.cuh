// Two ways for the resident kernel to assign scores to histogram bins, best first. Scores that are
// too bad to matter go to bin BINS.
#pragma once
#include "linear_bins.cuh"

constexpr u32 BINS = 256;

// Bins over a range of `Keys::fast`, so that repeated passes can tell any two scores apart. The
// worst key has the last bin to itself, so a mask's -inf takes no extra pass. Bin 0 takes all
// better keys too.
struct KeyBins {
  u32 high, shift, low, offset;

  __device__ explicit KeyBins(KeyRange range) : high(range.high) {
    const u32 span = range.high - range.low;
    shift = max(24 - __clz(span), 0);
    shift = min(shift + (span > (BINS - 2) << shift), 24u);
    // Or the compiler computes them again for each key.
    low = keep_in_register(edge(0)), offset = keep_in_register(((BINS - 1) << shift) - high);
  }

  __device__ u32 bin(u32 key) const {
    const u32 within = (max(key, low) + offset) >> shift;
    return key <= high ? within : BINS;
  }

  __device__ KeyRange keys(u32 bin) const {
    return {bin ? edge(bin) : 0, bin == BINS - 1 ? high : edge(bin + 1) - 1};
  }

 private:
  __device__ u32 edge(u32 bin) const { return high - min(high, (BINS - 1 - bin) << shift); }
};

// Linear bins, for the first pass. A score's bin serves as its key.
struct ScoreBins : LinearBins<BINS> {
  using LinearBins::LinearBins;

  __device__ static u32 bin(u32 key) { return key; }
  __device__ static KeyRange keys(u32 bin) { return {bin, bin}; }

  // An estimate of the `Keys::fast` of a bin's scores.
  __device__ KeyRange fast_keys(u32 bin) const {
    const auto key = [&](float at) { return Keys::fast(Pack<Score, 1>::filled(score(at))[0]); };
    return {bin ? key(bin - 0.6f) : 0, bin < BINS ? key(bin + 0.6f) : Keys::MAX_FAST};
  }
};
