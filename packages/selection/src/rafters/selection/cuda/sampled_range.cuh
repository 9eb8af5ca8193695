// Estimates the range that the resident kernel's histogram should cover. Every block reads the same
// sample: a score for each thread, in evenly spaced runs of 8. A bad estimate costs further passes,
// but never the result.
#pragma once
#include "histogram.cuh"

class SampledRange {
 public:
  __device__ explicit SampledRange(const Row& row) : row(row) {
    const u32 middle = (threadIdx.x / 4 | 1) * row.length() / (2 * RUNS);
    column = min(middle / 8 * 8 + threadIdx.x % 8, row.length() - 1);
    source = keep_in_register(row.score(row.begin + column));
  }

  __device__ void load() { sample = ld_global<1>(source); }

  // Bins that should hold the k-th score. Where k is a small part of the window, it is better than
  // the worst of the warps' best samples, and may be better than all of them.
  __device__ ScoreBins score_bins() const {
    const u32 k = row.args.k, key = Keys::from_bits(sample.words[0]);
    const bool is_small = k * 512 <= row.length() * min(WARPS, 16u);
    const KeyRange warps = KeyRange{key, key}.warp_union();
    const KeyRange keys = block_union({warps.low, is_small ? warps.low : warps.high});
    const auto score = [](u32 key) { return Pack<Score, 1>{Keys::to_bits(key)}[0]; };
    const float best = score(keys.low), worst = score(keys.high), further = best + (best - worst);
    return {k * THREADS < 16 * row.length() && fabsf(further) <= FLOAT_MAX ? further : best, worst};
  }

  // Columns that should hold the last winner, among the scores that tie at this fast key. With few
  // ties that is the whole window. Many are taken to spread evenly from where the sample first
  // meets them.
  __device__ KeyRange tie_columns(u32 key) const {
    const u32 length = row.length(), spacing = length / RUNS;
    const bool is_tied = Keys::fast(sample[0]) == key;
    const u32 ties = __syncthreads_count(is_tied);
    if (ties < THREADS / 16) return {0, length};
    const u32 first = block_union(KeyRange{is_tied ? column : length, 0}.warp_union()).low;
    const float density = __fdividef(ties * length, float(THREADS) * (length - first));
    const u32 extent = min(__fdividef(1.5f * row.args.k + 16, density), float(length));
    return {first - min(first, spacing), min(first + extent, length)};
  }

 private:
  static constexpr u32 WARPS = THREADS / WARP, RUNS = THREADS / 8;
  const Row& row;
  u32 column;
  const Score* source;
  Pack<Score, 1> sample;

  // The union of the warps' ranges. Two calls need a barrier between them.
  __device__ static KeyRange block_union(KeyRange warps) {
    __shared__ KeyRange ranges[WARPS];
    if (lane_index() == 0) ranges[warp_index()] = warps;
    __syncthreads();
    return KeyRange(ranges[lane_index() % WARPS]).warp_union();
  }
};
