// Exact top-k of rows that fit the registers of a block or a cluster. Histograms narrow a range of
// scores until few are in doubt; a sample makes the first one enough for most rows. Every block
// writes its own winners. Bound by latency, or by instructions if the rows are many.
//
// Settings:
//   MOST_DOUBTFUL   scores that are ranked by comparing all pairs
//   MOST_PAIRS      of them, for one block
//   REGISTERS       of a thread
#include "ranking.cuh"

constexpr u32 WARPS = THREADS / WARP;

// Every block draws the same sample: a score for each thread, in runs of 8.
__device__ u32 draw(const Row& row) {
  const u32 middle = (threadIdx.x / 4 | 1) * row.length() / (THREADS / 4);
  const u32 column = min(middle / 8 * 8 + threadIdx.x % 8, row.length() - 1);
  return load<1>(row.score(row.begin + column)).words[0];
}

// Scores that have the k-th between them, most likely. Where k is a small part of the window, even
// the worst of the warps' best samples is behind it, and all of them may be.
__device__ LinearScale guess_scores(const Row& row, u32 sample) {
  __shared__ Range ranges[WARPS];
  const u32 k = row.args.k, key = key_of_bits(sample);
  const bool is_small = k * 512 <= row.length() * min(WARPS, 16u);
  Range own = {__reduce_min_sync(ALL_LANES, key), __reduce_max_sync(ALL_LANES, key)};
  if (lane_index() == 0) ranges[warp_index()] = {own.low, is_small ? own.low : own.high};
  __syncthreads();
  own = ranges[lane_index() % WARPS];
  const auto score = [](u32 key) { return Pack<Score, 1>{bits_of_level(mirrored(key))}[0]; };
  const float best = score(__reduce_min_sync(ALL_LANES, own.low));
  const float worst = score(__reduce_max_sync(ALL_LANES, own.high));
  const float further = best + (best - worst);
  return {k * THREADS < 16 * row.length() && fabsf(further) <= FLOAT_MAX ? further : best, worst};
}

// The same once the keys are the columns of ties, if those are spread evenly.
__device__ Range guess_columns(const Row& row, const Verdict& ties) {
  const float part = __fdividef(row.args.k - ties.sure.all + 16, ties.doubtful.all);
  return {0, min(u32(1.5f * part * row.length()) + 1, row.length())};
}

__device__ bool is_settled(const Verdict& verdict) {
  const u32 doubtful = verdict.doubtful.all;
  if (verdict.bin == BINS) return false;
  if constexpr (ORDER == BY_COLUMN) return doubtful == 0;
  return doubtful <= MOST_DOUBTFUL && doubtful * verdict.most_doubtful <= MOST_PAIRS;
}

// Settles any row. A good first `range` saves time.
__device__ Verdict narrow(const Row& row, Share& share, Census& census, Range range, int round) {
  share.fetch();
  share.make_keys([](float score) { return quick_key(score); }, NO_KEY);
  for (u32 worst = WORST_QUICK_KEY;; ++round) {
    const Verdict verdict = census.judge(share, KeyScale(range), row.args.k, round);
    if (is_settled(verdict)) return verdict;
    if (verdict.bin == BINS) {
      range = {range.high + 1, worst};
    } else if (verdict.range.low < verdict.range.high) {
      range = verdict.range;
    } else {
      share.break_ties(verdict.range.low);
      range = guess_columns(row, verdict), worst = row.length();
    }
  }
}

__device__ Verdict settle(const Row& row, Share& share, Census& census, LinearScale scale) {
  Range range = {quick_key(scale.best), quick_key(scale.worst)};
  if (scale.is_usable()) {
    share.make_keys(scale, BINS);
    const Verdict verdict = census.judge(share, scale, row.args.k, 0);
    if (is_settled(verdict)) return verdict;
    range = scale.quick_keys(verdict.bin);
  }
  return narrow(row, share, census, range, scale.is_usable());
}

extern "C" __global__ __maxnreg__(REGISTERS) void topk_resident(
    const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  __shared__ Census census;
  __shared__ Ranking ranking;
  census.open();
  ranking.open();
  if constexpr (CLUSTER > 1) cluster_arrive();
  await_previous_kernel();

  const Row row(tensors, args, blockIdx.x / CLUSTER);
  if (row.is_taken_whole()) {
    return row.write_whole(blockIdx.x % CLUSTER * THREADS + threadIdx.x, CLUSTER * THREADS);
  }
  const u32 sample = draw(row);
  Share share(row);
  share.fetch();
  if constexpr (CLUSTER > 1) cluster_wait();
  const LinearScale scale = guess_scores(row, sample);
  const Verdict verdict = settle(row, share, census, scale);
  ranking.write(row, share, verdict);
}
