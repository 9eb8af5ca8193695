// Exact top-k of rows that fit in the registers of a block or a cluster. Histogram passes narrow a
// range of scores until few candidates remain; a sample makes the first pass enough for most rows.
// Every block writes its own winners. Bound by latency, or by instructions if the rows are many.
#include "ranking.cuh"
#include "sampled_range.cuh"

// Whether the candidates are few enough to rank by comparing all pairs.
__device__ bool is_settled(const ThresholdBin& found) {
  const u32 candidates = found.candidates.all;
  if (found.bin == BINS) return false;
  if constexpr (ORDER == BY_COLUMN) return candidates == 0;
  return candidates <= MAX_CANDIDATES && candidates * found.max_block_candidates <= MAX_PAIRS;
}

// Radix selection within a range of fast keys. Once that is down to one key, the ties are told
// apart by their columns. The result is settled, unless the first `range` is a single, wrong key.
__device__ ThresholdBin refine(const Row& row, RowKeys& row_keys, ClusterHistogram& histogram,
                               KeyRange range, int& pass) {
  row_keys.make_keys([](float score) { return Keys::fast(score); }, NO_KEY);
  for (bool by_column = false;;) {
    if (range.low == range.high) {
      if (by_column) return {BINS};
      row_keys.break_ties(range.low);
      range = SampledRange(row).tie_columns(range.low), by_column = true;
    }
    const ThresholdBin found = histogram.find_bin(row_keys, KeyBins(range), row.args.k, pass++);
    if (is_settled(found)) return found;
    const u32 worst = by_column ? row.length() : Keys::MAX_FAST;
    range = found.bin < BINS ? found.range : KeyRange{range.high, worst};
  }
}

// Three attempts, each slower and safer than the one before: linear bins over the sampled range,
// radix passes from the bin that those found, and radix passes over all keys.
__device__ ThresholdBin find_threshold_bin(const Row& row, RowKeys& row_keys,
                                           ClusterHistogram& histogram, ScoreBins bins) {
  int pass = 0;
  KeyRange range = {Keys::fast(bins.best), Keys::fast(bins.worst)};
  if (bins.is_usable()) {
    row_keys.make_keys(bins, BINS);
    const ThresholdBin found = histogram.find_bin(row_keys, bins, row.args.k, pass++);
    if (is_settled(found)) return found;
    range = bins.fast_keys(found.bin);
    row_keys.load();
  }
  const ThresholdBin found = refine(row, row_keys, histogram, range, pass);
  if (is_settled(found)) return found;
  row_keys.load();
  return refine(row, row_keys, histogram, {0, Keys::MAX_FAST}, pass);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    topk_resident(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  __shared__ ClusterHistogram histogram;
  __shared__ Ranking ranking;
  histogram.init();
  ranking.init();
  if constexpr (CLUSTER > 1) cluster_arrive();
  // The window seldom comes from the previous kernel, so the scores' loads need not wait for it.
  constexpr bool GUESSES = ONE_WAVE && !VALUES;
  if constexpr (!GUESSES) pdl_wait();
  Row row(tensors, args, blockIdx.x / CLUSTER, GUESSES);
  while (true) {
    if (row.selects_all()) {
      if constexpr (GUESSES) {
        pdl_wait();
        if (!row.confirm_guess()) continue;
      }
      return row.write_all(blockIdx.x % CLUSTER * THREADS + threadIdx.x, CLUSTER * THREADS);
    }
    SampledRange sample(row);
    RowKeys row_keys(row);
    if constexpr (GUESSES) pdl_wait();
    sample.load(), row_keys.load();
    __syncwarp();  // or ptxas may start the row's loads only once the sample has arrived
    if constexpr (ONE_WAVE) pdl_launch_dependents();
    if (GUESSES && !row.confirm_guess()) continue;

    if constexpr (CLUSTER > 1) cluster_wait();
    const ScoreBins bins = sample.score_bins();
    const ThresholdBin found = find_threshold_bin(row, row_keys, histogram, bins);
    return ranking.write(row, row_keys, found);
  }
}
