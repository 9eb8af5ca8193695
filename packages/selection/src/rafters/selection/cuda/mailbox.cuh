// All-to-all messages among a cluster's blocks, through distributed shared memory. With one block
// they are plain stores, which need no Hopper.
#pragma once
#include <rafters/ptx/mbarrier.cuh>

#include "arguments.cuh"

// Lies in shared memory.
struct Mailbox {
  Mbarrier arrived;

  // The cluster must pass a barrier between this and the first `send`.
  __device__ void init() {
    if constexpr (CLUSTER > 1) arrived.init(1);
  }

  template <class T>
  __device__ void send(u32 block, T* target, T value) {
    if constexpr (CLUSTER > 1) {
      st_async(block, target, value, &arrived);
    } else {
      *target = value;
    }
  }

  // All threads wait for the `bytes` that all blocks send to this one. `phase` counts the calls.
  __device__ void wait(u32 bytes, int phase) {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == THREADS - 1) arrived.arrive_expect_tx(bytes);
      arrived.wait(phase % 2);
    } else {
      __syncthreads();
    }
  }
};
