// The tile scheduler. Work tiles at a border are shorter, and a counter, if there is one, evens
// that out. It also keeps the tiles that run at once close together, so that L2 holds their halos.
#pragma once
#include "geometry.cuh"

constexpr u32 PRODUCER_BARRIER = CONSUMERS + 1;  // each consumer has a named barrier of its own
constexpr u32 CONSUMERS_BARRIER = PRODUCER_BARRIER + 1;

// The whole producer warpgroup calls this. `taken` is in shared memory.
__device__ inline u32 next_work_tile(u32 index, u32* counter, u32& taken) {
  if (!counter) return index + gridDim.x;
  bar_sync<WARPGROUP>(PRODUCER_BARRIER);
  if (threadIdx.x == 0) taken = atom_inc_global(counter);
  bar_sync<WARPGROUP>(PRODUCER_BARRIER);
  return gridDim.x + warp_uniform(taken);
}
