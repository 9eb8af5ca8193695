// One histogram of the keys that a cluster holds. Each block sends its counts to all, so all find
// the same bin, and each knows where its part of the results begins.
#pragma once
#include "post.cuh"
#include "scale.cuh"
#include "share.cuh"

// How many keys of some kind the cluster holds, and the blocks before this one.
struct Count {
  u32 all, earlier;

  // `own` is that of the block with this lane's number.
  __device__ static Count of(u32 own) {
    if constexpr (CLUSTER == 1) return {own, 0};
    const u32 lane = lane_index();
    return {__reduce_add_sync(ALL_LANES, lane < CLUSTER ? own : 0),
            __reduce_add_sync(ALL_LANES, lane < blockIdx.x % CLUSTER ? own : 0)};
  }
};

// Keys below the range win. The rest of the winners are among those in it, which are in doubt.
struct Verdict {
  u32 bin;  // of the k-th key. If it is BINS, nothing else is known.
  Range range;
  Count sure, doubtful;
  u32 most_doubtful;  // of one block
};

// Lies in shared memory.
class Census {
 public:
  // A barrier must follow.
  __device__ void open() {
    for (u32 i = threadIdx.x; i < BINS / 4; i += THREADS) bins[i] = {};
    if (threadIdx.x == 0) posts[0].open(), posts[1].open();
  }

  // Rounds count from 0.
  template <class Scale>
  __device__ Verdict judge(const Share& share, Scale scale, u32 k, int round) {
    // Counting the hopeless too is cheaper than a branch around each.
#pragma unroll
    for (const u32 key : share.keys) atomicAdd(reinterpret_cast<u32*>(bins) + scale.bin(key), 1);
    __syncthreads();
    Sums* sums = all_sums[round % 2];
    if (warp_index() == 0) send(sums, posts[round % 2]);
    posts[round % 2].collect(CLUSTER * BINS * sizeof(u16), round / 2);
    const u32 pair = pair_with(k, sums);
    if (pair == BINS) return {BINS};

    const u16* own = sums[lane_index() % CLUSTER].through + pair;
    const u32 previous = pair ? own[-1] : 0, even = own[0], odd = own[1];
    const bool is_odd = Count::of(even).all < k;
    const u32 bin = pair + is_odd, through = is_odd ? odd : even;
    const bool is_exact = Count::of(through).all == k;
    const u32 before = is_exact ? through : is_odd ? even : previous;
    const Range keys = scale.keys(bin);
    return {bin,
            {is_exact ? keys.high + 1 : keys.low, keys.high},
            Count::of(before),
            Count::of(through - before),
            __reduce_max_sync(ALL_LANES, through - before)};
  }

 private:
  // A block's running sums, from the best bin on.
  struct alignas(16) Sums {
    u16 through[BINS], padding[8];
  };

  uint4 bins[BINS / 4 + 1];   // zero between rounds, but for bin BINS
  Sums all_sums[2][CLUSTER];  // a block may be a round ahead of another
  Post posts[2];

  // The first of the two bins that hold the k-th key, or BINS.
  __device__ static u32 pair_with(u32 k, const Sums* sums) {
    u32 pairs = 0;
#pragma unroll
    for (u32 first = 0; first < BINS; first += 2 * THREADS) {
      const u32 odd = first + 2 * threadIdx.x + 1;
      u32 total = k;
      if (odd < BINS) {
        total = 0;
#pragma unroll
        for (int block = 0; block < CLUSTER; ++block) total += sums[block].through[odd];
      }
      pairs += __syncthreads_count(total < k);
    }
    return 2 * pairs;
  }

  __device__ void send(Sums* sums, Post& post) {
    uint4* own = bins + 2 * lane_index();
    const uint4 a = own[0], b = own[1];
    u32 through[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    own[0] = own[1] = {};
#pragma unroll
    for (int i = 1; i < 8; ++i) through[i] += through[i - 1];
    const u32 before = (warp_prefix_sum(through[7]) - through[7]) * 0x10001u;
    const auto pair = [&](int i) { return through[i] + (through[i + 1] << 16) + before; };
    const uint4 pairs = {pair(0), pair(2), pair(4), pair(6)};
    uint4* target = reinterpret_cast<uint4*>(&sums[blockIdx.x % CLUSTER]) + lane_index();
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) post.send(block, target, pairs);
  }
};
