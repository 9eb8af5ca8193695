// Sorting a team's first k entries, which are distinct. Needs room for 2k.
#pragma once
#include "team.cuh"

constexpr u32 LONGEST_BIN = 128;  // beyond it, comparing all pairs costs more than the network

// A bitonic network in which every pair ascends, so that k need not be a power of two.
__device__ inline void sort_by_network(Team& team, u32 k) {
  u64* entries = team.entries();
  for (u32 half = 1; half < k; half *= 2) {
    for (u32 step = half; step > 0; step /= 2) {
      for (u32 pair = team.thread(); pair < k; pair += THREADS) {
        const u32 lower = 2 * pair - (pair & (step - 1));
        const u32 upper = lower ^ (step == half ? 2 * half - 1 : step);
        if (lower >= k) break;
        if (upper >= k) continue;
        const u64 a = entries[lower], b = entries[upper];
        if (a > b) entries[lower] = b, entries[upper] = a;
      }
      team.sync();
    }
  }
}

// Calls `take(rank, entry)` for each. `own` spans the upper words that the thread wrote, and
// `last` bounds the lower ones. Entries are dealt into bins, then ranked within their bin.
template <class Take>
__device__ void rank_all(Team& team, u32 k, Span own, u32 last, Take take) {
  u64* entries = team.entries();
  if (k <= FEW) {
    team.sync();
    const u32 i = team.thread();
    if (i < k) take(count_below(entries, 0, k, entries[i]), entries[i]);
    return;
  }
  const Span span = team.merged(own);
  const u64 low = entry_of(span.low, 0), high = entry_of(span.high, last);
  const int shift = bin_shift(high - low);
  const auto bin_of = [&](u64 entry) { return u32((entry - low) >> shift); };
  team.for_each_between(k, low, high, [&](u64 entry) { atomicAdd(&team.bin(bin_of(entry)), 1); });
  team.sync();

  const uint4 sizes = team.bins[team.thread()];
  const u32 x = team.sum_before(sizes.x + sizes.y + sizes.z + sizes.w);
  team.bins[team.thread()] = {x, x + sizes.x, x + sizes.x + sizes.y,
                              x + sizes.x + sizes.y + sizes.z};
  if (team.merged({0, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))}).high > LONGEST_BIN) {
    sort_by_network(team, k);
    for (u32 i = team.thread(); i < k; i += THREADS) take(i, entries[i]);
    return;
  }

  // Each bin's counter moves from its beginning to its end.
  u64* dealt = entries + k;
  team.for_each_between(k, low, high,
                        [&](u64 entry) { dealt[atomicAdd(&team.bin(bin_of(entry)), 1)] = entry; });
  team.sync();
  for (u32 i = team.thread(); i < k; i += THREADS) {
    const u32 bin = bin_of(dealt[i]), begin = bin ? team.bin(bin - 1) : 0;
    take(begin + count_below(dealt, begin, team.bin(bin), dealt[i]), dealt[i]);
  }
}
