// A histogram over a range of keys, with four bins for each thread. Bin 0 counts all lower keys.
#pragma once
#include <rafters/rows/radix_select.cuh>

#include "arguments.cuh"

using Select = RadixSelect<THREADS, 1>;

// A bin's keys, how many entries it holds, and how many lie below it.
struct KeyBin {
  KeyRange keys;
  u32 before, size;
};

class KeyHistogram {
 public:
  // `select`'s histogram must be zero, and is so again after `find`.
  __device__ KeyHistogram(Select& select, KeyRange range) : select(select), range(range) {
    const u32 span = range.high - range.low;
    shift = max(__clz(Select::BINS - 1) - __clz(span), 0);
    shift += span >> shift == Select::BINS - 1;
  }

  __device__ void add(u32 key) const {
    if (key <= range.high)
      atomicAdd(&select.bin(key < range.low ? 0 : ((key - range.low) >> shift) + 1), 1);
  }

  __device__ void add_lower(u32 count) const {
    if (lane_index() == 0 && count) atomicAdd(&select.bin(0), count);
  }

  // Finds the bins of the entries of these ranks, from 1. `own` has the counts of this thread's
  // bins. A rank beyond the entries gives all keys above the range, with a size of 0.
  template <int N>
  __device__ void find(uint4 own, const u32 (&ranks)[N], KeyBin (&bins)[N]) const {
    __shared__ Bin found[N];
    select.histogram[threadIdx.x] = {};
    const u32 sum = own.x + own.y + own.z + own.w, before = select.exclusive_sum(sum);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (before >= ranks[i] || (before + sum < ranks[i] && threadIdx.x < THREADS - 1)) continue;
      Bin bin = {4 * threadIdx.x, before, own.x};
      const u32 next[] = {own.y, own.z, own.w, 0};
#pragma unroll
      for (const u32 size : next) {
        if (bin.before + bin.size < ranks[i]) bin = {bin.index + 1, bin.before + bin.size, size};
      }
      found[i] = bin;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) bins[i] = {keys(found[i].index), found[i].before, found[i].size};
  }

 private:
  Select& select;
  KeyRange range;
  int shift;

  __device__ KeyRange keys(u32 bin) const {
    if (bin == 0) return {0, range.low - 1};
    if (bin == Select::BINS) return {range.high + 1, Keys::MAX};
    const u32 low = range.low + ((bin - 1) << shift);
    return {low, low + min(range.high - low, (1u << shift) - 1)};
  }
};
