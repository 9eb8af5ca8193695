// Sorts a row's winners, which come in column order, by their keys. A least-significant-digit radix
// sort is stable, so ties stay in column order. It skips the bits that the keys' range does not
// use.
#pragma once
#include "key_histogram.cuh"
#include "row_blocks.cuh"

enum { NO_SORT, ALL_PAIRS, ONE_TILE, TILES };
constexpr u32 SORT_ITEMS = 8, SORT_TILE = SORT_ITEMS * THREADS;

// Lies in shared memory.
struct DigitCounters {
  u32 of_warp[THREADS / WARP][DIGITS + 1];  // the padding avoids bank conflicts in the scan
};

class RadixSort {
 public:
  // `tile` is shared memory for k entries or SORT_TILE, whichever is less.
  __device__ RadixSort(const Row& row, Select& select, DigitCounters& counters, u64* tile,
                       KeyRange keys)
      : row(row),
        select(select),
        counters(counters),
        tile(tile),
        low(keys.low),
        bits(32 - __clz(keys.high - keys.low | 1)) {}

  // By one block, in shared memory. `entries` may be the tile.
  __device__ void sort_one_tile(const u64* entries) {
    const u32 k = row.args.k;
    for (shift = 0; shift < bits; shift += DIGIT_BITS, entries = tile) partition(entries, k);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < k; i += THREADS) write(i, tile[i]);
  }

  // By all `blocks`, through global memory. `entries` has room for 2k.
  __device__ void sort_tiles(RowBlocks& blocks, u64* entries) {
    static_assert(SORT != TILES || THREADS >= DIGITS, "each digit needs a thread");
    __shared__ u32 totals[DIGITS], next_slot[DIGITS];
    const u32 k = row.args.k, share = (k + blocks.count - 1) / blocks.count;
    const u32 begin = min(blocks.index * share, k), end = min(begin + share, k);
    const bool has_digit = threadIdx.x < DIGITS;
    u64 *source = entries, *target = entries + k;
    for (shift = 0;; shift += DIGIT_BITS) {
      if (has_digit) totals[threadIdx.x] = next_slot[threadIdx.x] = 0;
      __syncthreads();
#pragma unroll 8
      for (u32 i = begin + threadIdx.x; i < end; i += THREADS)
        atomicAdd(&totals[digit(source[i])], 1);
      blocks.sum_digits(totals, next_slot);
      const u32 lower_digits = select.exclusive_sum(has_digit ? totals[threadIdx.x] : 0);
      if (has_digit) next_slot[threadIdx.x] += lower_digits;

      const bool is_last = shift + DIGIT_BITS >= bits;
      const u32* starts = counters.of_warp[0];
      for (u32 first = begin; first < end; first += SORT_TILE) {
        const u32 count = min(end - first, SORT_TILE);
        if (const u32 ahead = first + SORT_TILE + threadIdx.x * SORT_ITEMS; ahead < end)
          prefetch_l2(source + ahead);
        partition(source + first, count);
#pragma unroll 2
        for (u32 i = threadIdx.x; i < count; i += THREADS) {
          const u64 entry = tile[i];
          const u32 slot = next_slot[digit(entry)] + i - starts[digit(entry)];
          is_last ? write(slot, entry) : void(target[slot] = entry);
        }
        __syncthreads();
        if (has_digit)
          next_slot[threadIdx.x] +=
              (threadIdx.x + 1 < DIGITS ? starts[threadIdx.x + 1] : count) - starts[threadIdx.x];
        __syncthreads();
      }
      if (is_last) return;
      blocks.sync();
      u64* const written = target;
      target = source, source = written;
    }
  }

 private:
  const Row& row;
  Select& select;
  DigitCounters& counters;
  u64* tile;
  u32 low, bits, shift;

  __device__ u32 digit(u64 entry) const { return (key_of(entry) - low >> shift) % DIGITS; }
  __device__ void write(u32 slot, u64 entry) const {
    row.write(slot, column_of(entry), key_of(entry));
  }

  // The lanes that pass the same digit. `match.any` takes a step for each distinct one.
  __device__ static u32 lanes_with(u32 digit) {
    u32 lanes = FULL_MASK;
#pragma unroll
    for (u32 bit = 1; bit < DIGITS; bit *= 2) {
      asm volatile(
          "{ .reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.u32 p, t, 0;"
          " vote.sync.ballot.b32 t, p, -1; @!p not.b32 t, t; and.b32 %0, %0, t; }"
          : "+r"(lanes)
          : "r"(digit), "r"(bit));
    }
    return lanes;
  }

  // One stable pass, from `count` entries to the tile. Then the first warp's counters hold where
  // each digit begins.
  __device__ void partition(const u64* source, u32 count) {
    const u32 rounds = (count + THREADS - 1) / THREADS;
    const u32 first = warp_index() * rounds * WARP + lane_index();
    const auto has = [&](int i) { return i < rounds && first + i * WARP < count; };
    u32* own = counters.of_warp[warp_index()];
    u64 entries[SORT_ITEMS];
    u32 ranks[SORT_ITEMS];  // among this warp's entries with the same digit
#pragma unroll
    for (int i = 0; i < SORT_ITEMS; ++i) entries[i] = has(i) ? source[first + i * WARP] : 0;
#pragma unroll
    for (int i = 0; i < DIGITS; i += WARP) own[i + lane_index()] = 0;
#pragma unroll
    for (int i = 0; i < SORT_ITEMS; ++i) {
      if (i >= rounds) break;
      const u32 own_digit = has(i) ? digit(entries[i]) : DIGITS - 1;  // padding sorts last
      const u32 lanes = lanes_with(own_digit);
      __syncwarp();
      ranks[i] = own[own_digit] + __popc(lanes & (1u << lane_index()) - 1);
      __syncwarp();
      if (lanes >> lane_index() == 1) own[own_digit] = ranks[i] + 1;
    }
    __syncthreads();

    // A scan over the digits, and within each over the warps.
    constexpr u32 WARPS = THREADS / WARP, EACH = DIGITS / WARP;
    const auto counter = [&](u32 i) -> u32& {
      const u32 index = threadIdx.x * EACH + i;
      return counters.of_warp[index % WARPS][index / WARPS];
    };
    u32 sizes[EACH], sum = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) sum += sizes[i] = counter(i);
    sum = select.exclusive_sum(sum);
#pragma unroll
    for (int i = 0; i < EACH; ++i) counter(i) = sum, sum += sizes[i];
    __syncthreads();

#pragma unroll
    for (int i = 0; i < SORT_ITEMS; ++i) {
      if (has(i)) tile[own[digit(entries[i])] + ranks[i]] = entries[i];
    }
    __syncthreads();
  }
};
