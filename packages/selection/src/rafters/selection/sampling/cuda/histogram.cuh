// Histograms of 64-bit weights, which are counts or masses, and the search of their prefix sums.
#pragma once
#include "summary.cuh"

constexpr int BINS = 2 * THREADS, WARPS = THREADS / WARP;

// A thread's two neighbouring bins.
using BinPair = ulonglong2;

struct Found {
  u32 bin;  // BINS if the total is below the target
  u64 before, total;
  u64 weight;
};

struct Histogram {
  BinPair pairs[THREADS];
  u64 warp_sums[WARPS];
  Found found;

  // Shared memory has no native 64-bit atomic addition, so this carries by hand.
  __device__ void add(u32 bin, u64 weight) {
    u32* words = reinterpret_cast<u32*>(pairs) + 2 * bin;
    const u32 low = weight, high = u32(weight >> 32) + (atomicAdd(words, low) > ~low);
    if (high) atomicAdd(words + 1, high);
  }

  __device__ void count(u32 bin) { atomicAdd(reinterpret_cast<u32*>(pairs) + 2 * bin, 1); }

  // Adds those of N weights that are not 0. If a whole warp's share a bin, as on a flat row,
  // they would all wait for each other, and so are summed first.
  template <int N>
  __device__ void add(const u32 (&bins)[N], const u64 (&weights)[N]) {
    bool is_same_bin = bins[0] == __shfl_sync(FULL_MASK, bins[0], 0);
#pragma unroll
    for (int i = 1; i < N; ++i) is_same_bin &= bins[i] == bins[0];
    if (__all_sync(FULL_MASK, is_same_bin)) {
      u64 sum = 0;
#pragma unroll
      for (const u64 weight : weights) sum += weight;
      if ((sum = warp_total(sum)) && lane_index() == 0) add(bins[0], sum);
      return;
    }
    u32 *words = reinterpret_cast<u32*>(pairs), before[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (weights[i]) before[i] = atomicAdd(words + 2 * bins[i], u32(weights[i]));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 high = (weights[i] + before[i]) >> 32;
      if (high) atomicAdd(words + 2 * bins[i] + 1, high);
    }
  }

  __device__ BinPair& own() { return pairs[threadIdx.x]; }

  __device__ BinPair cluster_sum() {
    BinPair sum = {};
#pragma unroll 4
    for (u32 rank = 0; rank < CLUSTER; ++rank) {
      const BinPair pair = *in_block(rank, &own());
      sum.x += pair.x, sum.y += pair.y;
    }
    return sum;
  }

  // The same for the first `used` bins, if only block i % CLUSTER has added to bin i.
  __device__ BinPair cluster_gather(u32 used) {
    const u32 bin = 2 * threadIdx.x;
    if (bin >= used) return {};
    return {in_block(bin % CLUSTER, &own())->x, in_block((bin + 1) % CLUSTER, &own())->y};
  }

  // The first bin at which the prefix sum reaches `target_of(total)`, which is at least 1.
  __device__ Found find(BinPair pair, auto target_of) {
    const u64 sum = pair.x + pair.y;
    const u64 of_warp = __any_sync(FULL_MASK, sum != 0) ? warp_total(sum) : 0;
    if (lane_index() == 0) warp_sums[warp_index()] = of_warp;
    __syncthreads();
    if (of_warp || warp_index() == 0) search(pair, of_warp, target_of);
    __syncthreads();
    return found;
  }

  __device__ u64 total(BinPair pair) {
    return find(pair, [](u64) { return ~0ull; }).total;
  }

 private:
  __device__ void search(BinPair pair, u64 of_warp, auto target_of) {
    const u64 sum = pair.x + pair.y, others = lane_index() < WARPS ? warp_sums[lane_index()] : 0;
    const u64 total = warp_total(others), target = target_of(total);
    if (threadIdx.x == 0 && total < target) found = {BINS, total, total};
    u64 through = warp_total(lane_index() < warp_index() ? others : 0);
    if (through < target && target <= through + of_warp) {
      u64 inclusive = sum;
#pragma unroll
      for (int distance = 1; distance < WARP; distance *= 2) {
        const u64 earlier = __shfl_up_sync(FULL_MASK, inclusive, distance);
        if (lane_index() >= distance) inclusive += earlier;
      }
      through += inclusive;
      if (through - sum < target && target <= through) {
        const bool is_second = through - pair.y < target;
        found = {2 * threadIdx.x + is_second, through - (is_second ? pair.y : sum), total,
                 is_second ? pair.y : pair.x};
      }
    }
  }

  // `redux` takes 32 bits, so the sum goes in three limbs.
  __device__ static u64 warp_total(u64 x) {
    const auto limb = [&](int shift) {
      return u64(__reduce_add_sync(FULL_MASK, u32(x >> shift) & 0x3fffff)) << shift;
    };
    return limb(0) + limb(22) + limb(44);
  }
};

// The entries from `first` through `last`.
struct EntryRange {
  u64 first, last;

  // Whether an entry is at most `last`.
  __device__ bool reaches(float logit, u32 column) const {
    return logit > low() || (logit == low() && column <= (u32(last) & LAST_COLUMN));
  }

  __device__ float high() const { return logit_of(first); }
  __device__ float low() const { return logit_of(last); }

  // Its part from `from` through `to`, less the ends at which there can be no logit of type T.
  __device__ EntryRange part(u64 from, u64 to, u32 width) const {
    constexpr int SHIFT = COLUMN_BITS + 23 - OrderedKeys<T, true>::MANTISSA_BITS;
    constexpr u64 ORIGIN = u64(Keys::ZERO) << COLUMN_BITS, STEP = 1ull << SHIFT;
    from = max(from, first), to = min(to, last);
    const u64 past_from = (from - ORIGIN) % STEP, past_to = (to - ORIGIN) % STEP;
    if (past_from >= width) from += STEP - past_from;
    if (past_to >= width) to -= past_to - (width - 1);
    return {from, to};
  }
};

// Bins of equal width in the logits, the highest first. The width is a power of two, so their edges
// are exact. The range begins at the row's best entry.
struct LogitBins {
  static constexpr float ROUNDER = 0x1.8p23f;  // a sum with it keeps no fraction
  EntryRange range;
  float bin_width, inverse, top;

  __device__ explicit LogitBins(EntryRange range) : range(range) {
    const float high = range.high(), low = range.low();
    const float least = fmaxf(fmaxf(fabsf(high), fabsf(low)) * 0x1p-21f, 0x1p-120f);
    const float needed = fmaxf((high * 0.5f - low * 0.5f) * (2.f / (BINS - 2)), least);
    const u32 bits = (__float_as_uint(needed) & 0x7f800000) + 0x00800000;
    bin_width = __uint_as_float(bits), inverse = __uint_as_float(0x7f000000 - bits);
    top = level(high);
  }

  __device__ float level(float logit) const { return __fmaf_rd(logit, inverse, ROUNDER); }

  __device__ bool holds(float logit, u32 column) const { return range.reaches(logit, column); }

  __device__ u32 bin_of(float logit, u32) const {
    return __float_as_uint(top) - __float_as_uint(level(logit));
  }

  __device__ EntryRange entries_of(u32 bin, u32 width) const {
    const float floor = top - ROUNDER - bin;
    return range.part(entry_of((floor + 1) * bin_width, LAST_COLUMN) + 1,
                      entry_of(floor * bin_width, LAST_COLUMN), width);
  }
};

// Bins of equal width in the entries. They also tell equal logits apart.
struct EntryBins {
  EntryRange range;
  int shift = max(__clzll(BINS - 1) - __clzll(range.last - range.first), 0);

  __device__ bool holds(float logit, u32 column) const {
    return entry_of(logit, column) - range.first <= range.last - range.first;
  }

  __device__ u32 bin_of(float logit, u32 column) const {
    return (entry_of(logit, column) - range.first) >> shift;
  }

  __device__ EntryRange entries_of(u32 bin, u32 width) const {
    const u64 first = range.first + (u64(bin) << shift);
    return range.part(first, first + (1ull << shift) - 1, width);
  }
};
