// Stores to the shared memory of any block of a cluster. A lone block needs no Hopper.
#pragma once
#include <rafters/cluster.cuh>

#include "keys.cuh"

// Lies in shared memory.
struct Post {
  Mbarrier arrived;

  // Before the first `send`, the cluster passes a barrier.
  __device__ void open() {
    if constexpr (CLUSTER > 1) arrived.init(1);
  }

  template <class T>
  __device__ void send(u32 block, T* target, T value) {
    if constexpr (CLUSTER > 1) {
      send_to_peer(block, target, value, &arrived);
    } else {
      *target = value;
    }
  }

  // All threads wait for what all blocks send. Deliveries count from 0.
  __device__ void collect(u32 bytes, int delivery) {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == THREADS - 1) arrived.arrive_expecting(bytes);
      arrived.wait(delivery % 2);
    } else {
      __syncthreads();
    }
  }
};
