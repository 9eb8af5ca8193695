// Guesses for a census, from a sample that every block draws alike: a score for each thread, in
// evenly spaced runs of 8. A bad guess costs time and never the result.
#pragma once
#include "census.cuh"

class Probe {
 public:
  // Starts the load.
  __device__ explicit Probe(const Row& row) : row(row) {
    const u32 middle = (threadIdx.x / 4 | 1) * row.length() / (2 * RUNS);
    column = min(middle / 8 * 8 + threadIdx.x % 8, row.length() - 1);
    sample = load<1>(row.score(row.begin + column));
  }

  // Scores that have the k-th between them. Where k is a small part of the window, even the worst
  // of the warps' best samples is behind it, and all of them may be.
  __device__ ScoreScale guess_scores() const {
    const u32 k = row.args.k, key = key_of_bits(sample.words[0]);
    const bool is_small = k * 512 <= row.length() * min(WARPS, 16u);
    const Range warps = across_lanes({key, key});
    const Range keys = across_warps({warps.low, is_small ? warps.low : warps.high});
    const auto score = [](u32 key) { return Pack<Score, 1>{bits_of_level(mirrored(key))}[0]; };
    const float best = score(keys.low), worst = score(keys.high), further = best + (best - worst);
    return {k * THREADS < 16 * row.length() && fabsf(further) <= FLOAT_MAX ? further : best, worst};
  }

  // Columns that have the last winner between them, among the scores with this quick key. Few ties
  // need no guess; many are taken to spread evenly from where the sample first meets them.
  __device__ Range guess_columns(u32 key) const {
    const u32 length = row.length(), spacing = length / RUNS;
    const bool is_tied = quick_key(sample[0]) == key;
    const u32 ties = __syncthreads_count(is_tied);
    if (ties < THREADS / 16) return {0, length};
    const u32 first = across_warps(across_lanes({is_tied ? column : length, 0})).low;
    const float density = __fdividef(ties * length, float(THREADS) * (length - first));
    const u32 reach = min(__fdividef(1.5f * row.args.k + 16, density), float(length));
    return {first - min(first, spacing), min(first + reach, length)};
  }

 private:
  static constexpr u32 WARPS = THREADS / WARP, RUNS = THREADS / 8;
  const Row& row;
  u32 column;
  Pack<Score, 1> sample;

  __device__ static Range across_lanes(Range own) {
    return {__reduce_min_sync(ALL_LANES, own.low), __reduce_max_sync(ALL_LANES, own.high)};
  }

  // Two calls need a barrier between them.
  __device__ static Range across_warps(Range warps) {
    __shared__ Range ranges[WARPS];
    if (lane_index() == 0) ranges[warp_index()] = warps;
    __syncthreads();
    return across_lanes(ranges[lane_index() % WARPS]);
  }
};
