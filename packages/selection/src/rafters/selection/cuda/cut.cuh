// Selection among a team's entries. Each round spreads the bins over just the entries that are
// still in doubt, so scores that share their leading bits cost no more than others.
#pragma once
#include "team.cuh"

// The bin with the entry of this rank (from 1), or bin BINS if there are fewer. Clears the bins.
__device__ inline Bin locate(Team& team, u32 rank) {
  team.sync();
  const uint4 own = team.bins[team.thread()];
  team.bins[team.thread()] = {};
  Bin bin = {4u * team.thread(), team.sum_before(own.x + own.y + own.z + own.w), 0};
  if (bin.before < rank) {
    const u32 sizes[] = {own.x, own.y, own.z, own.w};
#pragma unroll
    for (const u32 size : sizes) {
      if (bin.size) continue;
      if (bin.before + size >= rank) {
        bin.size = size;
      } else {
        bin.index += 1, bin.before += size;
      }
    }
    if (bin.size || bin.index == BINS) team.found = bin, team.few_count = team.kept_count = 0;
  }
  team.sync();
  return team.found;
}

// The entry of this rank among the `size` entries from `low` to `high`.
__device__ inline u64 rank_few(Team& team, u32 count, u64 low, u64 high, u32 size, u32 rank) {
  team.for_each_between(count, low, high,
                        [&](u64 entry) { team.few[atomicAdd(&team.few_count, 1)] = entry; });
  team.sync();
  if (team.thread() < size) {
    const u64 entry = team.few[team.thread()];
    if (count_below(team.few, 0, size, entry) == rank - 1) team.cut = entry;
  }
  team.sync();
  return team.cut;
}

// A value that `rank` to `rank + slack` of the `count` distinct entries do not exceed. Each thread
// brings the span of the keys that it wrote.
__device__ inline u64 find_cut(Team& team, u32 count, u32 rank, u32 slack, Span own,
                               u32 last_column) {
  u64 low = 0, high = NO_ENTRY;  // of the entries in doubt
  u32 size = count;
  while (true) {
    const Span keys = team.merged(own);
    low = max(low, entry_of(keys.low, 0));
    high = min(high, entry_of(keys.high, last_column));
    // The worst key stays out of the bins, so that a mask's value is found at once.
    const u64 covered = keys.low < keys.high ? entry_of(keys.high, 0) - 1 : high;
    const int shift = bin_shift(covered - low);
    team.for_each_between(count, low, covered,
                          [&](u64 entry) { atomicAdd(&team.bin((entry - low) >> shift), 1); });

    const Bin bin = locate(team, rank);
    rank -= bin.before;
    size = bin.size ? bin.size : size - bin.before;
    low = bin.size ? low + (u64(bin.index) << shift) : covered + 1;
    if (bin.size) high = low + min(covered - low, (1ull << shift) - 1);
    if (size - rank <= slack) return high;
    if (size <= FEW) return rank_few(team, count, low, high, size, rank);
    own = {};
    team.for_each_between(count, low, high, [&](u64 entry) { own.add(key_of(entry)); });
  }
}

// Turns `count` candidates, which hold a score's bits above its column, into entries. Returns the
// cut of the best k.
__device__ inline u64 cut_candidates(Team& team, u32 count, u32 k, u32 last_column) {
  Span own;
  team.for_batches(count, [&](const u64(&batch)[BATCH], u32 first) {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * THREADS >= count) continue;
      const u32 key = key_of_bits(key_of(batch[i]));
      own.add(key);
      team.entries()[first + i * THREADS] = entry_of(key, column_of(batch[i]));
    }
  });
  return find_cut(team, count, k, 0, own, last_column);
}

// Calls `take(slot, entry)` for each entry that `wins`, with slots from 0 in any order. It
// follows a `locate`. If IN_PLACE, `take` may overwrite the entry at `slot`.
template <bool IN_PLACE, class Wins, class Take>
__device__ void collect(Team& team, u32 count, Wins wins, Take take) {
  const u32 earlier_lanes = (1u << lane_index()) - 1;
  team.for_batches(count, [&](const u64(&batch)[BATCH], u32) {
    u32 slots[BATCH], total = 0;
    bool won[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      won[i] = wins(batch[i]);
      const u32 winners = __ballot_sync(ALL_LANES, won[i]);
      slots[i] = total + __popc(winners & earlier_lanes);
      total += __popc(winners);
    }
    if constexpr (IN_PLACE) team.sync();
    u32 base = 0;
    if (lane_index() == 0) base = add_shared(&team.kept_count, total);
    base = __shfl_sync(ALL_LANES, base, 0);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (won[i]) take(base + slots[i], batch[i]);
    }
  });
}

struct UpTo {
  u64 cut;

  __device__ bool operator()(u64 entry) const { return entry <= cut; }
};

// Leaves the best k of `count` candidates at the front, and returns their cut.
__device__ inline u64 keep_best(Team& team, u32 count, u32 k, u32 last_column) {
  const u64 cut = cut_candidates(team, count, k, last_column);
  collect<true>(team, count, UpTo{cut}, [&](u32 slot, u64 entry) {
    team.entries()[slot] = entry_of(bits_of_level(mirrored(key_of(entry))), column_of(entry));
  });
  return cut;
}
