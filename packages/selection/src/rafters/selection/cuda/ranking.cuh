// Writes the winners among the scores that a cluster holds.
#pragma once
#include "census.cuh"

// Lies in shared memory.
class Ranking {
 public:
  // A barrier must follow.
  __device__ void open() {
    if (threadIdx.x == 0) post.open(), staged = 0;
  }

  // Sure winners take the first slots, in any order. The others go to all blocks, and each block
  // ranks its own. In ordered results, all are ranked.
  __device__ void write(const Row& row, const Share& share, const Verdict& verdict) {
    Count sure = verdict.sure, ranked = verdict.doubtful;
    if constexpr (ORDER != ANY_ORDER) {
      ranked = {sure.all + ranked.all, sure.earlier + ranked.earlier}, sure = {};
    }
    extern __shared__ u64 entries[];  // `resident.py` knows the sizes
    u32* ranked_columns = reinterpret_cast<u32*>(entries + row.args.capacity);
    u32* sure_columns = ranked_columns + row.args.capacity;

    const u32 sure_items = ORDER == ANY_ORDER ? share.below(verdict.range.low) : 0;
    const u32 ranked_items = share.below(verdict.range.high + 1) & ~sure_items;
    u32 ends = warp_prefix_sum(__popc(sure_items) | __popc(ranked_items) << 16), base = 0;
    if (lane_index() == WARP - 1) base = add_shared(&staged, ends);
    ends += __shfl_sync(ALL_LANES, base, WARP - 1);
    stage(share, ranked_items, ranked_columns + (ends >> 16));
    stage(share, sure_items, sure_columns + (ends & 0xffff));
    __syncthreads();

    const u32 own_sure = staged & 0xffff, own_ranked = staged >> 16;
#pragma unroll 1
    for (u32 i = threadIdx.x / CLUSTER; i < own_ranked; i += THREADS / CLUSTER) {
      const u32 column = row.begin + ranked_columns[i];
      const u32 key = ORDER == BY_COLUMN ? ZERO : key_of_bits(load<1>(row.score(column)).words[0]);
      post.send(threadIdx.x % CLUSTER, entries + ranked.earlier + i, entry_of(key, column));
    }
    if constexpr (ORDER == ANY_ORDER) {
#pragma unroll 2
      for (u32 i = THREADS - 1 - threadIdx.x; i < own_sure; i += THREADS) {
        row.write(sure.earlier + i, row.begin + sure_columns[i]);
      }
    }
    post.collect(ranked.all * sizeof(u64), 0);
    rank(entries, ranked, own_ranked, [&](u32 rank, u64 entry) {
      if (sure.all + rank < row.args.k) row.write(sure.all + rank, column_of(entry), key_of(entry));
    });
  }

 private:
  static constexpr u32 LANES = CLUSTER < 8 ? CLUSTER : 8;  // that rank one entry
  Post post;
  u32 staged;  // sure winners in the lower half, and those to rank in the upper

  __device__ static void stage(const Share& share, u32 items, u32* end) {
    while (items) {
      const u32 item = highest_bit(items);
      items ^= 1u << item;
      *--end = share.column(item);
    }
  }

  // Calls `take(rank, entry)` for this block's `own` entries.
  template <class Take>
  __device__ static void rank(const u64* entries, Count count, u32 own, Take take) {
#pragma unroll 1
    for (u32 first = warp_index() * (WARP / LANES); first < own; first += THREADS / LANES) {
      const u32 i = first + lane_index() / LANES;
      const u64 entry = entries[count.earlier + min(i, own - 1)];
      u32 below = 0;
#pragma unroll 1
      for (u32 j = threadIdx.x % LANES; j < count.all; j += 4 * LANES) {
#pragma unroll
        for (u32 step = 0; step < 4 * LANES; step += LANES) {
          below += (j + step < count.all ? entries[j + step] : NO_ENTRY) < entry;
        }
      }
#pragma unroll
      for (u32 by = 1; by < LANES; by *= 2) below += __shfl_xor_sync(ALL_LANES, below, by);
      if (threadIdx.x % LANES == 0 && i < own) take(below, entry);
    }
  }
};
