// Gathers the candidates of a cluster's blocks in its first block.
#pragma once
#include <rafters/ptx/mbarrier.cuh>

#include "candidates.cuh"

// Lies in shared memory.
struct ClusterMerge {
  Mbarrier counted, delivered;
  u64 counts[CLUSTER];

  __device__ static u32 block() { return blockIdx.x % CLUSTER; }

  __device__ void init() {
    if (threadIdx.x == 0) counted.init(1), delivered.init(1);
    cluster_arrive();
  }

  // Sends this block's count to all blocks, and returns the sum. `cluster_arrive` must come first.
  __device__ u32 count_all(u32 count, int attempt) {
    cluster_wait();
    if (threadIdx.x == 0) counted.arrive_expect_tx(sizeof(counts));
    if (threadIdx.x < CLUSTER) st_async(threadIdx.x, &counts[block()], count, &counted);
    counted.wait(attempt % 2);
    return count_before(CLUSTER);
  }

  // Appends the other blocks' candidates to the first block's. Whenever that is full, it keeps only
  // the best k. Returns how many it holds in the end.
  __device__ u32 gather(Select& select, u32 count, u32 k, u32 capacity, u32 last_column) {
    const u32 own_begin = count_before(block()), own_end = own_begin + counts[block()];
    u32 held = counts[0], begin = held;
    for (int round = 0;; ++round) {
      const u32 end = min(count, begin + capacity - held);
      if (block() == 0) {
        if (threadIdx.x == 0) delivered.arrive_expect_tx(8 * (end - begin));
        delivered.wait(round % 2);
      } else {
#pragma unroll 1
        for (u32 i = max(begin, own_begin) + threadIdx.x; i < min(end, own_end); i += THREADS) {
          st_async(0, select.entries() + held + (i - begin), select.entries()[i - own_begin],
                   &delivered);
        }
      }
      if (end == count) return held + (end - begin);
      if (block() == 0) keep_best(select, capacity, k, last_column);
      cluster_sync();
      held = k, begin = end;
    }
  }

 private:
  __device__ u32 count_before(u32 block) const {
    return __reduce_add_sync(FULL_MASK, lane_index() < block ? u32(counts[lane_index()]) : 0);
  }
};
