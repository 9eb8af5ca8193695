// The blocks that select one row together. With several (COOPERATIVE), they are all resident, and
// exchange through zeroed global memory. With one, each exchange is nothing or a barrier.
#pragma once
#include "arguments.cuh"

constexpr u32 DIGITS = 1 << DIGIT_BITS;  // of a radix sort's pass

// What a warp has found: entries below the threshold's key, and ties at it.
struct Counts {
  u32 lower, ties;

  __device__ Counts warp_sum() const {
    return {__reduce_add_sync(FULL_MASK, lower), __reduce_add_sync(FULL_MASK, ties)};
  }
};

struct CountScan {
  Counts earlier, all;

  // Lane i passes the counts of `source` i, and the result is for `target`.
  __device__ static CountScan of(Counts own, u32 source, u32 target) {
    return {(source < target ? own : Counts{}).warp_sum(), own.warp_sum()};
  }
};

class RowBlocks {
 public:
  u32 count, index;

  __device__ RowBlocks(const Tensors& tensors, const Arguments& args)
      : count(COOPERATIVE ? args.splits : 1), index(blockIdx.x % count) {
    const u64 words = sizeof(Exchange) / 8 + count * (1 + DIGITS / 2);  // radix.py counts them too
    exchange =
        reinterpret_cast<Exchange*>(tensors.exchange + blockIdx.x / count * (words + words % 2));
    block_counts = reinterpret_cast<u64*>(exchange + 1);
    digit_counts = reinterpret_cast<u32*>(block_counts + count);
  }

  __device__ void sync() {
    __syncthreads();
    if constexpr (COOPERATIVE) {
      arrivals += count;
      if (threadIdx.x == 0) {
        red_add_release(&exchange->arrivals, 1);
        while (int(ld_acquire(&exchange->arrivals) - arrivals) < 0);
      }
      __syncthreads();
    }
  }

  // The lowest of all threads' keys. It is also a barrier, at which all blocks but the first
  // `staying` take their leave, and get no result. Call it once.
  __device__ u32 lowest_key(u32 block_lowest, u32 staying) {
    if constexpr (COOPERATIVE) {
      if (threadIdx.x == 0) atomicMax(&exchange->inverted_key, ~block_lowest);
      if (index >= staying) {
        if (threadIdx.x == 0) red_add_release(&exchange->arrivals, 1);
        return 0;
      }
      sync();
      count = staying;
      return ~__ldcg(&exchange->inverted_key);
    }
    return block_lowest;
  }

  // Turns a block's histogram in shared memory into the row's, and returns this thread's four bins.
  // Three buffers take turns: while one is summed, the last may still be read, and the next is
  // zeroed.
  __device__ uint4 sum_histograms(uint4* histogram) {
    __syncthreads();
    if constexpr (COOPERATIVE) {
      uint4* sums = exchange->histograms[passes % 3];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u64 pair = reinterpret_cast<u64*>(histogram)[i * THREADS + threadIdx.x];
        if (pair) atomicAdd(reinterpret_cast<u64*>(sums) + i * THREADS + threadIdx.x, pair);
      }
      if (++passes >= 3 && index == 0) exchange->histograms[passes % 3][threadIdx.x] = {};
      sync();
      return __ldcg(sums + threadIdx.x);
    }
    return histogram[threadIdx.x];
  }

  // A scan over the warps of all blocks. Call it once.
  __device__ CountScan scan(Counts own) {
    if constexpr (THREADS == WARP && !COOPERATIVE) return {{}, own};
    __shared__ Counts warps[THREADS / WARP];
    const auto of_warp = [](const Counts* all) {
      return lane_index() < THREADS / WARP ? all[lane_index()] : Counts{};
    };
    if (lane_index() == 0) warps[warp_index()] = own;
    __syncthreads();
    const CountScan block = CountScan::of(of_warp(warps), lane_index(), warp_index());
    if constexpr (!COOPERATIVE) return block;

    constexpr u32 PUBLISHED = 1u << 31;
    __shared__ Counts earlier[THREADS / WARP], all[THREADS / WARP];
    if (threadIdx.x == 0)
      st_relaxed(block_counts + index, u64(block.all.ties) << 32 | block.all.lower | PUBLISHED);
    u64 word = 0;
    while (threadIdx.x < count && !word) word = ld_relaxed(block_counts + threadIdx.x);
    const CountScan part =
        CountScan::of({u32(word) & ~PUBLISHED, u32(word >> 32)}, threadIdx.x, index);
    if (lane_index() == 0) earlier[warp_index()] = part.earlier, all[warp_index()] = part.all;
    __syncthreads();
    const Counts before = of_warp(earlier).warp_sum();
    return {{before.lower + block.earlier.lower, before.ties + block.earlier.ties},
            of_warp(all).warp_sum()};
  }

  // `all` holds this block's count of each digit, and `earlier` zeros. They become the sums over
  // all blocks, and over those before this one. Two calls need a `sync` between them.
  __device__ void sum_digits(u32* all, u32* earlier) {
    __syncthreads();
    if constexpr (COOPERATIVE) {
      if (threadIdx.x < DIGITS)
        digit_counts[index * DIGITS + threadIdx.x] = all[threadIdx.x], all[threadIdx.x] = 0;
      sync();
      const u32 digit = threadIdx.x % DIGITS;
      u32 sum = 0, before = 0;
#pragma unroll 16
      for (u32 block = threadIdx.x / DIGITS; block < count; block += THREADS / DIGITS) {
        const u32 own = __ldcg(digit_counts + block * DIGITS + digit);
        sum += own, before += block < index ? own : 0;
      }
      atomicAdd(all + digit, sum), atomicAdd(earlier + digit, before);
      __syncthreads();
    }
  }

 private:
  struct Exchange {
    u32 arrivals, inverted_key, padding[30];
    uint4 histograms[3][THREADS];
  };

  Exchange* exchange;
  u64* block_counts;
  u32* digit_counts;
  u32 arrivals = 0, passes = 0;
};
