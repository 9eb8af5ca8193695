// Ping-pong scheduling: the two consumer warpgroups issue their products in turn, so that one's
// exponentials run beside the other's `wgmma`.
#pragma once
#include "geometry.cuh"

template <bool ENABLED>
struct PingPong {
  u32 warpgroup = warp_uniform(threadIdx.x / WARPGROUP);  // 1 or 2, and its named barrier

  __device__ PingPong() {
    if (warpgroup == 2) pass();
  }

  __device__ void wait() const {
    if (ENABLED) bar_sync<2 * WARPGROUP>(warpgroup);
  }

  __device__ void pass() const {
    if (ENABLED) bar_arrive<2 * WARPGROUP>(3 - warpgroup);
  }
};
