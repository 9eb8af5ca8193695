// Selects the top k among the streaming kernel's candidates in shared memory. A candidate holds a
// score's raw bits above its column, which the filter writes more cheaply than a key.
#pragma once
#include <rafters/rows/radix_select.cuh>
#include "linear_bins.cuh"

using Select = RadixSelect<THREADS, GROUPS>;
constexpr int WARPS = Select::WARPS, BINS = Select::BINS;
using SelectBins = LinearBins<BINS - 1>;
static_assert(sizeof(Select) == SELECT_BYTES, "stream.py counts it");

// Turns `count` candidates into entries, and returns the k-th best.
__device__ inline u64 find_kth_entry(Select& select, u32 count, u32 k, u32 last_column) {
  KeyRange own = KeyRange::none();
  select.for_batches(count, [&](const u64(&batch)[Select::BATCH], u32 first) {
#pragma unroll
    for (int i = 0; i < Select::BATCH; ++i) {
      if (first + i * THREADS >= count) continue;
      const u32 key = Keys::from_bits(key_of(batch[i]));
      own.add(key);
      select.entries()[first + i * THREADS] = make_entry(key, column_of(batch[i]));
    }
  });
  return select.find_threshold(count, k, 0, own, last_column);
}

struct UpTo {
  u64 threshold;

  __device__ bool operator()(u64 entry) const { return entry <= threshold; }
};

// Moves the best k of `count` candidates to the front, and returns the k-th best entry.
__device__ inline u64 keep_best(Select& select, u32 count, u32 k, u32 last_column) {
  const u64 threshold = find_kth_entry(select, count, k, last_column);
  select.compact<true>(count, UpTo{threshold}, [&](u32 slot, u64 entry) {
    select.entries()[slot] = make_entry(Keys::to_bits(key_of(entry)), column_of(entry));
  });
  return threshold;
}

// The best and the worst score that a thread has seen, but for NaN.
class Extremes {
 public:
  __device__ void add(float score) {
    best = fmaxf(best, merit(score)), worst = fminf(worst, merit(score));
  }

  // Linear bins over the whole group's scores. They start a little before the worst of the warps'
  // best, so that a few outliers do not stretch them. Two calls need a barrier between them.
  __device__ SelectBins bins(Select& select) const {
    const float warp_best = warp_max(best), warp_worst = -warp_max(-worst);
    const int warp = select.thread() / WARP, other = lane_index() % WARPS;
    if (lane_index() == 0) {
      select.warp_lows[warp] = __float_as_uint(warp_best < warp_worst ? infinity() : warp_best);
      select.warp_highs[warp] = __float_as_uint(warp_worst);
    }
    select.sync();
    const float first = -warp_max(-__uint_as_float(select.warp_lows[other]));
    const float last = -warp_max(-__uint_as_float(select.warp_highs[other]));
    return {merit(first + (first - last) / 4), merit(last)};
  }

 private:
  float best = -infinity(), worst = infinity();

  __device__ static float merit(float score) { return LARGEST ? score : -score; }
};

// The fast path: one linear histogram, in fewer instructions than radix selection. Calls
// `take(slot, column)` for the best k of `count` candidates, in any order. If scores tie, are
// infinite or pile up in one bin, it returns false, with no call made and the candidates unchanged.
template <class Take>
__device__ bool select_by_linear_bins(Select& select, u32 count, u32 k, Take take) {
  const auto exists = [](u64 candidate) { return column_of(candidate) != column_of(NO_ENTRY); };
  const auto score = [](u64 candidate) { return Pack<Score, 1>{key_of(candidate)}[0]; };
  Extremes own;
  select.for_each(count, [&](u64 candidate) { own.add(score(candidate)); });  // NO_ENTRY is a NaN
  const SelectBins bins = own.bins(select);
  if (!bins.is_usable()) return select.sync(), false;

  const auto bin_of = [&](u64 candidate) {
    return exists(candidate) ? bins(score(candidate)) : BINS - 1;
  };
  select.for_each(count, [&](u64 candidate) { atomicAdd(&select.bin(bin_of(candidate)), 1); });
  const Bin bin = select.find_bin(k);
  if (bin.size > Select::FEW || bin.index == BINS - 1) return false;

  const auto is_winner = [&](u64 candidate) {
    if (bin_of(candidate) == bin.index) {
      const u64 entry = make_entry(Keys::from_bits(key_of(candidate)), column_of(candidate));
      select.few[atomicAdd(&select.few_count, 1)] = entry;
    }
    return bin_of(candidate) < bin.index;
  };
  select.compact<false>(count, is_winner,
                        [&](u32 slot, u64 entry) { take(slot, column_of(entry)); });
  select.sync();
  if (select.thread() < bin.size) {
    const u64 entry = select.few[select.thread()];
    const u32 slot = bin.before + count_below(select.few, 0, bin.size, entry);
    if (slot < k) take(slot, column_of(entry));
  }
  return true;
}
