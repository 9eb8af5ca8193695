// Brings the candidates of a cluster's blocks to its first block (Hopper).
#pragma once
#include <rafters/cluster.cuh>

#include "cut.cuh"

// Lies in shared memory.
struct Merger {
  Mbarrier counted, delivered;
  u64 counts[CLUSTER];

  __device__ static u32 block() { return blockIdx.x % CLUSTER; }

  __device__ void open() {
    if (threadIdx.x == 0) counted.init(1), delivered.init(1);
    cluster_arrive();
  }

  // Tells every block this one's count, and returns the sum. Each call follows a `cluster_arrive`.
  __device__ u32 total(u32 count, int attempt) {
    cluster_wait();
    if (threadIdx.x == 0) counted.arrive_expecting(sizeof(counts));
    if (threadIdx.x < CLUSTER) send_to_peer(threadIdx.x, &counts[block()], count, &counted);
    counted.wait(attempt % 2);
    return count_before(CLUSTER);
  }

  // Lays all candidates end to end. Whenever the first block is full it keeps only the best k.
  // Returns how many it holds in the end.
  __device__ u32 deliver(Team& team, u32 total, u32 k, u32 capacity, u32 last_column) {
    const u32 own_begin = count_before(block()), own_end = own_begin + counts[block()];
    u32 held = counts[0], begin = held;
    for (int round = 0;; ++round) {
      const u32 end = min(total, begin + capacity - held);
      if (block() == 0) {
        if (threadIdx.x == 0) delivered.arrive_expecting(8 * (end - begin));
        delivered.wait(round % 2);
      } else {
#pragma unroll 1
        for (u32 i = max(begin, own_begin) + threadIdx.x; i < min(end, own_end); i += THREADS) {
          send_to_peer(0, team.entries() + held + (i - begin), team.entries()[i - own_begin],
                       &delivered);
        }
      }
      if (end == total) return held + (end - begin);
      if (block() == 0) keep_best(team, capacity, k, last_column);
      cluster_sync();
      held = k, begin = end;
    }
  }

 private:
  __device__ u32 count_before(u32 block) const {
    return __reduce_add_sync(ALL_LANES, lane_index() < block ? u32(counts[lane_index()]) : 0);
  }
};
