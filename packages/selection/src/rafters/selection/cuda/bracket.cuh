// Estimates a range of keys that holds the k-th. A bad estimate costs time, but never the result.
#pragma once
#include "key_histogram.cuh"

// The keys from rank `first` through rank `last` among the threads' `keys`, or somewhat more. If
// `last` is beyond them, so is the range.
template <int N>
__device__ KeyRange keys_between(Select& select, const u32 (&keys)[N], u32 first, u32 last) {
  KeyRange range = KeyRange::none();
#pragma unroll
  for (const u32 key : keys) {
    if (key != NO_KEY) range.add(key);
  }
  range = select.group_union(range);
  if (range.low > range.high) return {0, Keys::MAX};
#pragma unroll 1
  for (int pass = 0; pass < 3; ++pass) {
    const KeyHistogram histogram(select, range);
#pragma unroll
    for (const u32 key : keys) histogram.add(key);
    __syncthreads();
    KeyBin ends[2];
    histogram.find(select.histogram[threadIdx.x], {first, last}, ends);
    if (!ends[0].size) return {0, Keys::MAX};
    range = {ends[0].keys.low, ends[1].keys.high};
    const u32 surplus = first - 1 - ends[0].before + ends[1].before + ends[1].size - last;
    if (!ends[1].size || surplus <= (last - first) / 4 + 4) break;
  }
  return range;
}

// For a small k. The k-th best of the threads' best scores is never better than the row's k-th.
__device__ inline KeyRange bracket_by_maxima(Select& select, u32 best, u32 k) {
  if (2 * k > WARP) return keys_between(select, {best}, 1, k);
  // 32 maxima are enough then, and each warp can rank them without a histogram.
  if constexpr (THREADS > WARP) {
    __shared__ u32 inverted[WARP];
    if (threadIdx.x < WARP) inverted[threadIdx.x] = 0;
    __syncthreads();
    atomicMax(&inverted[lane_index()], ~best);
    __syncthreads();
    best = ~inverted[lane_index()];
  }
  KeyRange range = KeyRange::none();
#pragma unroll 1
  for (u32 count = 0; count < k;) {
    const u32 key = __reduce_min_sync(FULL_MASK, best);
    range.add(min(key, Keys::MAX));
    count += __popc(__ballot_sync(FULL_MASK, best == key));
    if (best == key) best = NO_KEY;
  }
  return range;
}

// Scores from a run of RUN columns at a random place in each of equal intervals.
class Sample {
 public:
  // Starts the loads. Blocks that pass the same window get the same sample.
  __device__ void load(const Row& row) {
    length = row.length();
    if (length <= SIZE) return;
    const u32 interval = length / (SIZE / RUN);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const u32 run = (i * THREADS + threadIdx.x) / RUN;
      const u32 start = u64(run) * length / (SIZE / RUN);
      const u32 offset = __umulhi(hash(row.index * SIZE + run), interval - RUN + 1);
      scores[i] = ld_global<1>(row.score(row.begin + start + offset + threadIdx.x % RUN));
    }
  }

  // Reaches `sigmas` standard deviations to either side of the k-th key's expected rank.
  __device__ KeyRange bracket(Select& select, u32 k, u32 sigmas) const {
    if (length <= SIZE) return {0, Keys::MAX};
    u32 keys[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) keys[i] = Keys::from_bits(scores[i].words[0]);
    const float share = fminf(__fdividef(k, length), 1), expected = share * SIZE;
    const float unsampled = 1 - __fdividef(SIZE, length);
    const float margin = sigmas * sqrt_approx(fmaxf(expected * (1 - share) * unsampled, 0));
    const float first = fmaxf(expected - margin, 1),
                last = expected + margin + sigmas * sigmas / 3 + 2;
    return keys_between(select, keys, first, last);
  }

 private:
  static constexpr u32 PER_THREAD = 4, SIZE = PER_THREAD * THREADS, RUN = 8;
  u32 length;
  Pack<Score, 1> scores[PER_THREAD];
};
