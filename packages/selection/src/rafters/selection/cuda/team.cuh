// A team is the threads that select among one row's candidates, in shared memory.
//
// Settings:
//   THREADS   in a team
//   GROUP     teams, and so rows, in a block
#pragma once
#include <rafters/memory.cuh>
#include <rafters/warp.cuh>

#include "keys.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int BINS = 4 * THREADS;
constexpr int FEW = THREADS < 128 ? THREADS : 128;  // entries ranked by comparing all pairs
constexpr int BATCH = 4;                            // entries that a thread reads at once

// The lowest and the highest of some keys.
struct Span {
  u32 low = NO_KEY, high = 0;

  __device__ void add(u32 key) { low = min(low, key), high = max(high, key); }
};

struct Bin {
  u32 index, before, size;
};

// Lies in shared memory, with `capacity` entries behind it. `stream.py` knows its size.
struct alignas(16) Team {
  uint4 bins[THREADS];  // all zero between uses
  u64 few[FEW];
  u32 lows[WARP], highs[WARP], sums[WARP];
  u64 cut;  // no higher entry can win
  Bin found;
  u32 few_count, kept_count;
  u32 count;  // the entries that warps have asked room for
  u32 held;   // those that got it, if some did not

  __device__ static int thread() { return GROUP == 1 ? threadIdx.x : threadIdx.x % THREADS; }
  __device__ static int index() { return GROUP == 1 ? 0 : threadIdx.x / THREADS; }

  __device__ static Team& number(int index, u32 capacity) {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Team*>(memory + index * ((sizeof(Team) + 8 * capacity) / 16));
  }

  __device__ static void sync() {
    if constexpr (GROUP == 1) {
      __syncthreads();
    } else {
      await_threads<THREADS>(1 + index());
    }
  }

  __device__ u64* entries() { return reinterpret_cast<u64*>(this + 1); }
  __device__ u32& bin(u32 index) { return reinterpret_cast<u32*>(bins)[index]; }

  // Of all threads' spans. Two calls need a barrier between them.
  __device__ Span merged(Span own) {
    const auto across_lanes = [](Span span) {
      return Span{__reduce_min_sync(ALL_LANES, span.low), __reduce_max_sync(ALL_LANES, span.high)};
    };
    own = across_lanes(own);
    if (lane_index() == 0) lows[thread() / WARP] = own.low, highs[thread() / WARP] = own.high;
    sync();
    return across_lanes({lows[lane_index() % WARPS], highs[lane_index() % WARPS]});
  }

  // The sum over the earlier threads. Two calls need a barrier between them.
  __device__ u32 sum_before(u32 own) {
    const int warp = thread() / WARP;
    const u32 through = warp_prefix_sum(own);
    if (lane_index() == WARP - 1) sums[warp] = through;
    sync();
    const u32 earlier = lane_index() < warp ? sums[lane_index()] : 0;
    return through - own + __reduce_add_sync(ALL_LANES, earlier);
  }

  // Calls `use(batch, first)` for all of `count` entries. Element i of a batch is entry
  // `first + i * THREADS`, or NO_ENTRY past the last. All threads make as many calls.
  template <class Use>
  __device__ void for_batches(u32 count, Use use) {
#pragma unroll 1
    for (u32 base = 0; base < count; base += BATCH * THREADS) {
      const u32 first = base + thread();
      u64 batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        batch[i] = first + i * THREADS < count ? entries()[first + i * THREADS] : NO_ENTRY;
      }
      use(batch, first);
    }
  }

  // Calls `use(entry)` for each element of those batches.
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
};

static_assert(sizeof(Team) == 16 * THREADS + 8 * FEW + 12 * WARP + 48, "update stream.py");

// How far to shift a distance of up to `reach` for it to name a bin.
__device__ inline int bin_shift(u64 reach) { return max(__clzll(BINS - 1) - __clzll(reach), 0); }

// How many of `entries[begin, end)` are below `entry`.
__device__ inline u32 count_below(const u64* entries, u32 begin, u32 end, u64 entry) {
  u32 below = 0;
#pragma unroll 4
  for (u32 i = begin; i < end; ++i) below += entries[i] < entry;
  return below;
}
