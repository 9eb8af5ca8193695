// Exact top-k of rows that fit the registers of a block or a cluster. Histograms narrow a range of
// scores until few are in doubt; a sample makes the first one enough for most rows. Every block
// writes its own winners. Bound by latency, or by instructions if the rows are many.
//
// Settings:
//   MOST_DOUBTFUL   scores that are ranked by comparing all pairs
//   MOST_PAIRS      of them, for one block
//   REGISTERS       of a thread
#include "probe.cuh"
#include "ranking.cuh"

__device__ bool is_settled(const Verdict& verdict) {
  const u32 doubtful = verdict.doubtful.all;
  if (verdict.bin == BINS) return false;
  if constexpr (ORDER == BY_COLUMN) return doubtful == 0;
  return doubtful <= MOST_DOUBTFUL && doubtful * verdict.most_doubtful <= MOST_PAIRS;
}

// Once `range` is down to one key, the ties are told apart by their columns. The verdict is
// settled, unless the first `range` is one key and the wrong one.
__device__ Verdict narrow(const Row& row, Share& share, Census& census, Range range, int& round) {
  share.make_keys([](float score) { return quick_key(score); }, NO_KEY);
  for (bool by_column = false;;) {
    if (range.low == range.high) {
      if (by_column) return {BINS};
      share.break_ties(range.low);
      range = Probe(row).guess_columns(range.low), by_column = true;
    }
    const Verdict verdict = census.judge(share, KeyScale(range), row.args.k, round++);
    if (is_settled(verdict)) return verdict;
    const u32 worst = by_column ? row.length() : WORST_QUICK_KEY;
    range = verdict.bin < BINS ? verdict.range : Range{range.high, worst};
  }
}

// Three tries, each slower and surer than the one before.
__device__ Verdict settle(const Row& row, Share& share, Census& census, ScoreScale scale) {
  int round = 0;
  Range range = {quick_key(scale.best), quick_key(scale.worst)};
  if (scale.is_usable()) {
    share.make_keys(scale, BINS);
    const Verdict verdict = census.judge(share, scale, row.args.k, round++);
    if (is_settled(verdict)) return verdict;
    range = scale.quick_keys(verdict.bin);
    share.fetch();
  }
  const Verdict verdict = narrow(row, share, census, range, round);
  if (is_settled(verdict)) return verdict;
  share.fetch();
  return narrow(row, share, census, {0, WORST_QUICK_KEY}, round);
}

extern "C" __global__ __maxnreg__(REGISTERS) void topk_resident(const
                                                                __grid_constant__ Tensors tensors,
                                                                const
                                                                __grid_constant__ Arguments args) {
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
  const Probe probe(row);
  Share share(row);
  share.fetch();
  if constexpr (CLUSTER > 1) cluster_wait();
  const ScoreScale scale = probe.guess_scores();
  const Verdict verdict = settle(row, share, census, scale);
  ranking.write(row, share, verdict);
}
