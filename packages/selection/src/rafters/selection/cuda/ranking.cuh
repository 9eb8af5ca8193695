// The resident kernel's last step: writes the winners, and the best of the candidates.
#pragma once
#include "histogram.cuh"

// Lies in shared memory.
class Ranking {
 public:
  // A barrier must follow.
  __device__ void init() {
    if (threadIdx.x == 0) mailbox.init(), staged = 0;
  }

  // Winners take the first slots, in any order. Candidates are sent to all blocks, and each block
  // ranks its own by comparing all pairs. For ordered results, the winners are ranked with them.
  __device__ void write(const Row& row, const RowKeys& row_keys, const ThresholdBin& found) {
    Count winners = found.winners, ranked = found.candidates;
    if constexpr (ORDER != ANY_ORDER) {
      ranked = {winners.all + ranked.all, winners.earlier + ranked.earlier}, winners = {};
    }
    extern __shared__ u64 entries[];  // `resident.py` knows the sizes
    u32* ranked_columns = reinterpret_cast<u32*>(entries + row.args.capacity);
    u32* winner_columns = ranked_columns + row.args.capacity;

    const u32 winner_items = ORDER == ANY_ORDER ? row_keys.below(found.range.low) : 0;
    const u32 ranked_items = row_keys.below(found.range.high + 1) & ~winner_items;
    u32 ends = warp_inclusive_sum(__popc(winner_items) | __popc(ranked_items) << 16),
        warp_start = 0;
    if (lane_index() == WARP - 1) warp_start = atom_add_shared(&staged, ends);
    ends += __shfl_sync(FULL_MASK, warp_start, WARP - 1);
    stage(row_keys, ranked_items, ranked_columns + (ends >> 16));
    stage(row_keys, winner_items, winner_columns + (ends & 0xffff));
    __syncthreads();

    const u32 own_winners = staged & 0xffff, own_ranked = staged >> 16;
#pragma unroll 1
    for (u32 i = threadIdx.x / CLUSTER; i < own_ranked; i += THREADS / CLUSTER) {
      const u32 column = row.begin + ranked_columns[i];
      const u32 key = ORDER == BY_COLUMN
                          ? Keys::ZERO
                          : Keys::from_bits(ld_global<1>(row.score(column)).words[0]);
      mailbox.send(threadIdx.x % CLUSTER, entries + ranked.earlier + i, make_entry(key, column));
    }
    if constexpr (ORDER == ANY_ORDER) {
#pragma unroll 2
      for (u32 i = THREADS - 1 - threadIdx.x; i < own_winners; i += THREADS) {
        row.write(winners.earlier + i, row.begin + winner_columns[i]);
      }
    }
    mailbox.wait(ranked.all * sizeof(u64), 0);
    rank(entries, ranked, own_ranked, [&](u32 rank, u64 entry) {
      if (winners.all + rank < row.args.k) {
        row.write(winners.all + rank, column_of(entry), key_of(entry));
      }
    });
  }

 private:
  static constexpr u32 LANES = CLUSTER < 8 ? CLUSTER : 8;  // that rank one entry
  Mailbox mailbox;
  u32 staged;  // two 16-bit counts: of winners, and above it of entries to rank

  // Writes the columns of the items in a bit mask, downwards from `end`.
  __device__ static void stage(const RowKeys& row_keys, u32 items, u32* end) {
    while (items) {
      const u32 item = bfind(items);
      items ^= 1u << item;
      *--end = row_keys.column(item);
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
      for (u32 by = 1; by < LANES; by *= 2) below += __shfl_xor_sync(FULL_MASK, below, by);
      if (threadIdx.x % LANES == 0 && i < own) take(below, entry);
    }
  }
};
