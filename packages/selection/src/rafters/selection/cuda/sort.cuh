// Sorts the first k entries in shared memory, for ordered results. Needs room for 2k.
#pragma once
#include "candidates.cuh"

constexpr u32 LONGEST_BIN = 128;  // beyond it, comparing all pairs costs more than bitonic sort

// A bitonic sort in which every comparison ascends, so that k need not be a power of two.
__device__ inline void bitonic_sort(Select& select, u32 k) {
  u64* entries = select.entries();
  for (u32 half = 1; half < k; half *= 2) {
    for (u32 step = half; step > 0; step /= 2) {
      for (u32 pair = select.thread(); pair < k; pair += THREADS) {
        const u32 lower = 2 * pair - (pair & (step - 1));
        const u32 upper = lower ^ (step == half ? 2 * half - 1 : step);
        if (lower >= k) break;
        if (upper >= k) continue;
        const u64 a = entries[lower], b = entries[upper];
        if (a > b) entries[lower] = b, entries[upper] = a;
      }
      select.sync();
    }
  }
}

// A bucket sort, which calls `take(rank, entry)` for each entry. `own` is the range of the upper
// words that this thread wrote, and `last` bounds the lower words. A bin is ranked by comparing all
// pairs; if one is too long for that, the bitonic sort takes over.
template <class Take>
__device__ void sort_entries(Select& select, u32 k, KeyRange own, u32 last, Take take) {
  u64* entries = select.entries();
  if (k <= Select::FEW) {
    select.sync();
    const u32 i = select.thread();
    if (i < k) take(count_below(entries, 0, k, entries[i]), entries[i]);
    return;
  }
  const KeyRange span = select.group_union(own);
  const u64 low = make_entry(span.low, 0), high = make_entry(span.high, last);
  const int shift = select.bin_shift(high - low);
  const auto bin_of = [&](u64 entry) { return u32((entry - low) >> shift); };
  select.for_each_between(k, low, high,
                          [&](u64 entry) { atomicAdd(&select.bin(bin_of(entry)), 1); });
  select.sync();

  const uint4 sizes = select.histogram[select.thread()];
  const u32 x = select.exclusive_sum(sizes.x + sizes.y + sizes.z + sizes.w);
  select.histogram[select.thread()] = {x, x + sizes.x, x + sizes.x + sizes.y,
                                       x + sizes.x + sizes.y + sizes.z};
  if (select.group_union({0, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))}).high >
      LONGEST_BIN) {
    bitonic_sort(select, k);
    for (u32 i = select.thread(); i < k; i += THREADS) take(i, entries[i]);
    return;
  }

  // Scatter into the bins. Each bin's counter moves from its beginning to its end.
  u64* binned = entries + k;
  select.for_each_between(
      k, low, high, [&](u64 entry) { binned[atomicAdd(&select.bin(bin_of(entry)), 1)] = entry; });
  select.sync();
  for (u32 i = select.thread(); i < k; i += THREADS) {
    const u32 bin = bin_of(binned[i]), begin = bin ? select.bin(bin - 1) : 0;
    take(begin + count_below(binned, begin, select.bin(bin), binned[i]), binned[i]);
  }
}
