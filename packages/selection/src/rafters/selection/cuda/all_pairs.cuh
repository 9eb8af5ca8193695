// Ranks few entries by comparing all pairs, which takes fewer barriers than any histogram.
#pragma once
#include "key_histogram.cuh"

// Calls `take(rank, entry)` for this block's share of `count` entries in shared memory. Each of
// `blocks` has a copy of them. As many lanes share an entry as there are threads for.
template <class Take>
__device__ void rank_all_pairs(const u64* entries, u32 count, u32 block, u32 blocks, Take take) {
  const u32 threads = blocks * THREADS;
  const u32 lane_bits = min(max(__clz(count - 1 | 1) - __clz(threads) - 1, 0), 5),
            lanes = 1u << lane_bits;
  const u32 warp = warp_index() * blocks + block;
#pragma unroll 1
  for (u32 first = warp * WARP >> lane_bits; first < count; first += threads >> lane_bits) {
    const u32 i = first + (lane_index() >> lane_bits), lane = lane_index() & lanes - 1;
    const u64 entry = entries[min(i, count - 1)];
    u32 rank = 0;
#pragma unroll 4
    for (u32 j = lane; j < count; j += lanes) rank += entries[j] < entry;
#pragma unroll 1
    for (u32 distance = 1; distance < lanes; distance *= 2)
      rank += __shfl_xor_sync(FULL_MASK, rank, distance);
    if (lane == 0 && i < count) take(rank, entry);
  }
}

// The fast path for a small k. If few of a block's `entries` have keys up to `high`, and k do, it
// calls `take(slot, entry)` for the best k, by score or by column. Else it returns false.
template <bool BY_KEY, class Entries, class Take>
__device__ bool select_among_few(Select& select, Entries& entries, u32 high, u32 k, Take take) {
  constexpr u32 MOST = THREADS == WARP ? 64 : THREADS <= 256 ? 128 : 256;
  u64* few = reinterpret_cast<u64*>(select.histogram);
  entries.template pass<true>({0, high}, false, [&](u64 entry) {
    const u32 lanes = __ballot_sync(FULL_MASK, key_of(entry) <= high);
    u32 slot = 0;
    if (lane_index() == 0) slot = atom_add_shared(&select.few_count, __popc(lanes));
    slot = __shfl_sync(FULL_MASK, slot, 0) + __popc(lanes & (1u << lane_index()) - 1);
    if (key_of(entry) <= high && slot < MOST) few[slot] = entry;
  });
  __syncthreads();
  const u32 count = select.few_count;
  if (count < k || count > MOST) {
    select.histogram[threadIdx.x] = {};
    __syncthreads();
    return false;
  }
  const auto swapped = [](u64 entry) { return make_entry(column_of(entry), key_of(entry)); };
  rank_all_pairs(few, count, 0, 1, [&](u32 rank, u64 entry) {
    if (rank < k) BY_KEY ? take(rank, entry) : void(select.few[rank] = swapped(entry));
  });
  if constexpr (!BY_KEY) {
    __syncthreads();
    rank_all_pairs(select.few, k, 0, 1, [&](u32 slot, u64 entry) { take(slot, swapped(entry)); });
  }
  return true;
}
