// Radix selection among one row's entries (see keys.cuh) in shared memory, by a group of THREADS
// threads. A block has GROUPS such groups, each with its own row.
//
// Each pass spreads the histogram over the range of the entries that are still candidates, not over
// a fixed digit. So scores that share their leading bits take no more passes than others.
#pragma once
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/keys.cuh>

namespace rafters {

struct Bin {
  u32 index, before, size;  // `before` counts the entries of all lower bins
};

// How many of `entries[begin, end)` are below `entry`.
__device__ inline u32 count_below(const u64* entries, u32 begin, u32 end, u64 entry) {
  u32 below = 0;
#pragma unroll 4
  for (u32 i = begin; i < end; ++i) below += entries[i] < entry;
  return below;
}

// Lies in dynamic shared memory, with room for `capacity` entries behind it.
template <int THREADS, int GROUPS>
struct alignas(16) RadixSelect {
  static constexpr int WARPS = THREADS / WARP, BINS = 4 * THREADS;
  static constexpr int FEW = THREADS < 128 ? THREADS : 128;  // ranked by comparing all pairs
  static constexpr int BATCH = 4;                            // entries that a thread reads at once

  uint4 histogram[THREADS];  // all zero between uses
  u64 few[FEW];
  u32 warp_lows[WARP], warp_highs[WARP], warp_sums[WARP];
  u64 threshold;  // no higher entry can be in the top k
  Bin found_bin;
  u32 few_count, compacted_count;
  u32 reserved;  // for the caller that appends entries: how many it has asked room for,
  u32 stored;    // and how many got it, if some did not

  __device__ static int thread() { return GROUPS == 1 ? threadIdx.x : threadIdx.x % THREADS; }
  __device__ static int group() { return GROUPS == 1 ? 0 : threadIdx.x / THREADS; }
  __device__ static void sync() { GROUPS == 1 ? __syncthreads() : bar_sync<THREADS>(1 + group()); }

  __device__ static RadixSelect& of_group(int group, u32 capacity) {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<RadixSelect*>(memory +
                                           group * ((sizeof(RadixSelect) + 8 * capacity) / 16));
  }

  // How far to shift a difference of up to `span` for it to be a bin's index.
  __device__ static int bin_shift(u64 span) { return max(__clzll(BINS - 1) - __clzll(span), 0); }

  __device__ u64* entries() { return reinterpret_cast<u64*>(this + 1); }
  __device__ u32& bin(u32 index) { return reinterpret_cast<u32*>(histogram)[index]; }

  // The union of all threads' ranges. Two calls need a barrier between them.
  __device__ KeyRange group_union(KeyRange own) {
    own = own.warp_union();
    if (lane_index() == 0) {
      warp_lows[thread() / WARP] = own.low, warp_highs[thread() / WARP] = own.high;
    }
    sync();
    return KeyRange{warp_lows[lane_index() % WARPS], warp_highs[lane_index() % WARPS]}.warp_union();
  }

  // A scan over the group's threads. Two calls need a barrier between them.
  __device__ u32 exclusive_sum(u32 own) {
    const int warp = thread() / WARP;
    const u32 inclusive = warp_inclusive_sum(own);
    if (lane_index() == WARP - 1) warp_sums[warp] = inclusive;
    sync();
    const u32 earlier = lane_index() < warp ? warp_sums[lane_index()] : 0;
    return inclusive - own + __reduce_add_sync(FULL_MASK, earlier);
  }

  // Calls `use(batch, first)` for the first `count` entries. Element i of a batch is entry
  // `first + i * THREADS`, or NO_ENTRY past the last. All threads make the same number of calls.
  template <class Use>
  __device__ void for_batches(u32 count, Use use) {
#pragma unroll 1
    for (u32 start = 0; start < count; start += BATCH * THREADS) {
      const u32 first = start + thread();
      u64 batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        batch[i] = first + i * THREADS < count ? entries()[first + i * THREADS] : NO_ENTRY;
      }
      use(batch, first);
    }
  }

  // Calls `use(entry)` for each element of those batches, NO_ENTRY included.
  template <class Use>
  __device__ void for_each(u32 count, Use use) {
    for_batches(count, [&](const u64(&batch)[BATCH], u32) {
#pragma unroll
      for (const u64 entry : batch) use(entry);
    });
  }

  template <class Use>
  __device__ void for_each_between(u32 count, u64 low, u64 high, Use use) {
    for_each(count, [&](u64 entry) {
      if (low <= entry && entry <= high) use(entry);
    });
  }

  // The bin that holds the entry of this rank (from 1), or bin BINS if the histogram has fewer
  // entries. Clears the histogram, `few_count` and `compacted_count`.
  __device__ Bin find_bin(u32 rank) {
    sync();
    const uint4 own = histogram[thread()];
    histogram[thread()] = {};
    Bin bin = {4u * thread(), exclusive_sum(own.x + own.y + own.z + own.w), 0};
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
      if (bin.size || bin.index == BINS) found_bin = bin, few_count = compacted_count = 0;
    }
    sync();
    return found_bin;
  }

  // A threshold that `rank` to `rank + slack` of the `count` entries do not exceed. `own` is the
  // range of the keys that this thread wrote.
  __device__ u64 find_threshold(u32 count, u32 rank, u32 slack, KeyRange own, u32 last_column) {
    u64 low = 0, high = NO_ENTRY;  // of the `size` candidates
    u32 size = count;
    while (true) {
      const KeyRange keys = group_union(own);
      low = max(low, make_entry(keys.low, 0));
      high = min(high, make_entry(keys.high, last_column));
      // The worst key stays out of the histogram. A mask's -inf would stretch it, and cost a pass.
      const u64 covered = keys.low < keys.high ? make_entry(keys.high, 0) - 1 : high;
      const int shift = bin_shift(covered - low);
      for_each_between(count, low, covered,
                       [&](u64 entry) { atomicAdd(&bin((entry - low) >> shift), 1); });

      const Bin found = find_bin(rank);
      rank -= found.before;
      size = found.size ? found.size : size - found.before;
      low = found.size ? low + (u64(found.index) << shift) : covered + 1;
      if (found.size) high = low + min(covered - low, (1ull << shift) - 1);
      if (size - rank <= slack) return high;
      if (size <= FEW) return rank_few(count, low, high, size, rank);
      own = KeyRange::none();
      for_each_between(count, low, high, [&](u64 entry) { own.add(key_of(entry)); });
    }
  }

  // Stream compaction: calls `take(slot, entry)` for each entry that `passes`, with slots from 0 in
  // any order. `find_bin` must come first. If IN_PLACE, `take` may overwrite the entry at `slot`.
  template <bool IN_PLACE, class Passes, class Take>
  __device__ void compact(u32 count, Passes passes, Take take) {
    const u32 earlier_lanes = (1u << lane_index()) - 1;
    for_batches(count, [&](const u64(&batch)[BATCH], u32) {
      u32 slots[BATCH], warp_count = 0;
      bool passed[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        passed[i] = passes(batch[i]);
        const u32 lanes = __ballot_sync(FULL_MASK, passed[i]);
        slots[i] = warp_count + __popc(lanes & earlier_lanes);
        warp_count += __popc(lanes);
      }
      if constexpr (IN_PLACE) sync();
      u32 first_slot = 0;
      if (lane_index() == 0) first_slot = atom_add_shared(&compacted_count, warp_count);
      first_slot = __shfl_sync(FULL_MASK, first_slot, 0);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (passed[i]) take(first_slot + slots[i], batch[i]);
      }
    });
  }

 private:
  // The entry of this rank among the `size` entries from `low` through `high`.
  __device__ u64 rank_few(u32 count, u64 low, u64 high, u32 size, u32 rank) {
    for_each_between(count, low, high, [&](u64 entry) { few[atomicAdd(&few_count, 1)] = entry; });
    sync();
    if (thread() < size) {
      const u64 entry = few[thread()];
      if (count_below(few, 0, size, entry) == rank - 1) threshold = entry;
    }
    sync();
    return threshold;
  }
};

}  // namespace rafters
