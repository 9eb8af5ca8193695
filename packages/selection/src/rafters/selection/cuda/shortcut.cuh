// Selection with one linear histogram, in fewer instructions than `find_cut`. It gives up where
// scores tie, are infinite, or crowd into a bin.
#pragma once
#include "cut.cuh"
#include "linear.cuh"

using TeamScale = LinearScale<BINS - 1>;

// Of the scores that a thread has seen, without NaN.
class Extremes {
 public:
  __device__ void add(float score) {
    best = fmaxf(best, merit(score)), worst = fminf(worst, merit(score));
  }

  // Over all threads' scores. It starts a little before the worst of the warps' best, so that a few
  // outliers do not stretch it. Two calls need a barrier between them.
  __device__ TeamScale scale(Team& team) const {
    const float warp_best = warp_max(best), warp_worst = -warp_max(-worst);
    const int warp = team.thread() / WARP, other = lane_index() % WARPS;
    if (lane_index() == 0) {
      team.lows[warp] = __float_as_uint(warp_best < warp_worst ? infinity() : warp_best);
      team.highs[warp] = __float_as_uint(warp_worst);
    }
    team.sync();
    const float first = -warp_max(-__uint_as_float(team.lows[other]));
    const float last = -warp_max(-__uint_as_float(team.highs[other]));
    return {merit(first + (first - last) / 4), merit(last)};
  }

 private:
  float best = -infinity(), worst = infinity();

  __device__ static float merit(float score) { return LARGEST ? score : -score; }
};

// Calls `take(slot, column)` for the best k of `count` candidates, in any order. Returns false if
// it gives up, with no call made and the candidates as they were.
template <class Take>
__device__ bool take_best_quickly(Team& team, u32 count, u32 k, Take take) {
  const auto exists = [](u64 candidate) { return column_of(candidate) != column_of(NO_ENTRY); };
  const auto score = [](u64 candidate) { return Pack<Score, 1>{key_of(candidate)}[0]; };
  Extremes own;
  team.for_each(count, [&](u64 candidate) { own.add(score(candidate)); });  // NO_ENTRY is a NaN
  const TeamScale scale = own.scale(team);
  if (!scale.is_usable()) return team.sync(), false;

  const auto bin_of = [&](u64 candidate) {
    return exists(candidate) ? scale(score(candidate)) : BINS - 1;
  };
  team.for_each(count, [&](u64 candidate) { atomicAdd(&team.bin(bin_of(candidate)), 1); });
  const Bin bin = locate(team, k);
  if (bin.size > FEW || bin.index == BINS - 1) return false;

  const auto is_sure = [&](u64 candidate) {
    if (bin_of(candidate) == bin.index) {
      const u64 entry = entry_of(key_of_bits(key_of(candidate)), column_of(candidate));
      team.few[atomicAdd(&team.few_count, 1)] = entry;
    }
    return bin_of(candidate) < bin.index;
  };
  collect<false>(team, count, is_sure, [&](u32 slot, u64 entry) { take(slot, column_of(entry)); });
  team.sync();
  if (team.thread() < bin.size) {
    const u64 entry = team.few[team.thread()];
    const u32 slot = bin.before + count_below(team.few, 0, bin.size, entry);
    if (slot < k) take(slot, column_of(entry));
  }
  return true;
}
