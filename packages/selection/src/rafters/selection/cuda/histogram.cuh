// A histogram of the keys that a cluster holds. Each block sends its prefix sums to all blocks, so
// all find the same threshold bin, and each knows where its part of the results begins.
#pragma once
#include "bins.cuh"
#include "mailbox.cuh"
#include "registers.cuh"

// A count of keys over the whole cluster, and over the blocks before this one.
struct Count {
  u32 all, earlier;

  // Lane i passes the count of block i.
  __device__ static Count of(u32 own) {
    if constexpr (CLUSTER == 1) return {own, 0};
    const u32 lane = lane_index();
    return {__reduce_add_sync(FULL_MASK, lane < CLUSTER ? own : 0),
            __reduce_add_sync(FULL_MASK, lane < blockIdx.x % CLUSTER ? own : 0)};
  }
};

// The bin that holds the k-th key. Keys below its range are winners. Those in it are candidates for
// the remaining places.
struct ThresholdBin {
  u32 bin;  // BINS if the k-th key is beyond the bins; nothing else is set then
  KeyRange range;
  Count winners, candidates;
  u32 max_block_candidates;
};

// Lies in shared memory.
class ClusterHistogram {
 public:
  // A barrier must follow.
  __device__ void init() {
    for (u32 i = threadIdx.x; i < BINS / 4; i += THREADS) counts[i] = {};
    if (threadIdx.x == 0) mailboxes[0].init(), mailboxes[1].init();
  }

  // One pass: counts the keys, and finds the bin of the k-th. `pass` counts the calls.
  template <class Bins>
  __device__ ThresholdBin find_bin(const RowKeys& row_keys, Bins bins, u32 k, int pass) {
    // Counting the keys beyond the bins too is cheaper than a branch around each.
#pragma unroll
    for (const u32 key : row_keys.keys) {
      atomicAdd(reinterpret_cast<u32*>(counts) + bins.bin(key), 1);
    }
    __syncthreads();
    PrefixSums* sums = all_sums[pass % 2];
    if (warp_index() == 0) send(sums, mailboxes[pass % 2]);
    mailboxes[pass % 2].wait(CLUSTER * BINS * sizeof(u16), pass / 2);
    const u32 pair = pair_with(k, sums);
    if (pair == BINS) return {BINS};

    const u16* own = sums[lane_index() % CLUSTER].inclusive + pair;
    const u32 previous = pair ? own[-1] : 0, even = own[0], odd = own[1];
    const bool is_odd = Count::of(even).all < k;
    const u32 bin = pair + is_odd, inclusive = is_odd ? odd : even;
    const bool is_exact = Count::of(inclusive).all == k;
    const u32 before = is_exact ? inclusive : is_odd ? even : previous;
    const KeyRange keys = bins.keys(bin);
    return {bin,
            {is_exact ? keys.high + 1 : keys.low, keys.high},
            Count::of(before),
            Count::of(inclusive - before),
            __reduce_max_sync(FULL_MASK, inclusive - before)};
  }

 private:
  // A block's inclusive prefix sums over the bins.
  struct alignas(16) PrefixSums {
    u16 inclusive[BINS], padding[8];
  };

  uint4 counts[BINS / 4 + 1];       // zero between passes, but for bin BINS
  PrefixSums all_sums[2][CLUSTER];  // double-buffered: a block may be a pass ahead of another
  Mailbox mailboxes[2];

  // Each thread tests two bins. Returns the first of the two that hold the k-th key, or BINS.
  __device__ static u32 pair_with(u32 k, const PrefixSums* sums) {
    u32 pairs = 0;
#pragma unroll
    for (u32 first = 0; first < BINS; first += 2 * THREADS) {
      const u32 odd = first + 2 * threadIdx.x + 1;
      u32 sum = k;
      if (odd < BINS) {
        sum = 0;
#pragma unroll
        for (int block = 0; block < CLUSTER; ++block) sum += sums[block].inclusive[odd];
      }
      pairs += __syncthreads_count(sum < k);
    }
    return 2 * pairs;
  }

  // One warp scans the block's counts, clears them, and sends the sums to every block.
  __device__ void send(PrefixSums* sums, Mailbox& mailbox) {
    uint4* own = counts + 2 * lane_index();
    const uint4 a = own[0], b = own[1];
    u32 inclusive[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    own[0] = own[1] = {};
#pragma unroll
    for (int i = 1; i < 8; ++i) inclusive[i] += inclusive[i - 1];
    const u32 before = (warp_inclusive_sum(inclusive[7]) - inclusive[7]) * 0x10001u;
    const auto pair = [&](int i) { return inclusive[i] + (inclusive[i + 1] << 16) + before; };
    const uint4 pairs = {pair(0), pair(2), pair(4), pair(6)};
    uint4* target = reinterpret_cast<uint4*>(&sums[blockIdx.x % CLUSTER]) + lane_index();
#pragma unroll
    for (int block = 0; block < CLUSTER; ++block) mailbox.send(block, target, pairs);
  }
};
