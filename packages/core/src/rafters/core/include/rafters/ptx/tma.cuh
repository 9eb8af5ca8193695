// The Tensor Memory Accelerator (TMA), which copies boxes of a tensor between global and shared
// memory. One thread issues a copy. Every box here has rows of 128 bytes, under the 128-byte
// swizzle.
#pragma once
#include <rafters/ptx/mbarrier.cuh>

namespace rafters {

// A `CUtensorMap`: a `const __grid_constant__` kernel parameter, filled from the launch's `maps`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int SWIZZLE_BYTES = 128, SWIZZLE_ALIGNMENT = 1024;  // of a box's row, and of its start

// The byte offset in a box of the 16-byte `chunk` of a `row`.
__device__ inline u32 swizzled(u32 row, u32 chunk) {
  return row * SWIZZLE_BYTES + (chunk ^ row % 8) * 16;
}

__device__ inline void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Reports the whole box's bytes on `barrier`, the zeros from beyond the tensor too. `x` is the
// innermost coordinate.
__device__ inline void tma_load(u32 target, const TensorMap& map, int x, int y, int z,
                                Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier))
      : "memory");
}

// The same for a map of five axes, the innermost first.
__device__ inline void tma_load(u32 target, const TensorMap& map, const int (&coords)[5],
                                Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(coords[0]), "r"(coords[1]), "r"(coords[2]), "r"(coords[3]), "r"(coords[4]),
      "r"(shared_address(barrier))
      : "memory");
}

// Loads one box into each of the cluster's first BLOCKS blocks, and signals each one's `barrier`.
template <int BLOCKS>
__device__ void tma_load_multicast(u32 target, const TensorMap& map, int x, int y, int z,
                                   Mbarrier* barrier) {
  if constexpr (BLOCKS == 1) {
    tma_load(target, map, x, y, z, barrier);
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "h"(u16((1 << BLOCKS) - 1))
        : "memory");
  }
}

// Each thread that wrote shared memory calls this, before the barrier after which TMA or `wgmma`
// reads it.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void tma_store(const TensorMap& map, int x, int y, int z, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source)
      : "memory");
}

// The same without a tensor map, for contiguous bytes. Everything is a multiple of 16.
__device__ inline void bulk_store(void* target, u32 source, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

// Waits until all of this thread's stores of either kind but the last PENDING have read their
// source.
template <int PENDING>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

}  // namespace rafters
