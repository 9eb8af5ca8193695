// Hopper's copy engine (TMA): boxes of a tensor, between global and shared memory. One thread
// starts a copy. In shared memory a box starts at a multiple of 1024 bytes, and is swizzled.
#pragma once
#include <rafters/cluster.cuh>

namespace rafters {

// A `const __grid_constant__` parameter of the kernel, filled from `CudaLaunch.maps`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr int BOX_ROW_BYTES = 128;
constexpr int BOX_ALIGNMENT = 1024;

// Where a box keeps the 16 bytes number `chunk` of one of its rows.
__device__ inline u32 swizzled(u32 row, u32 chunk) {
  return row * BOX_ROW_BYTES + (chunk ^ row % 8) * 16;
}

__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Counts the box's bytes on `barrier`, those outside the tensor too. `x` is the innermost axis.
__device__ inline void load_box(u32 target, const TensorMap& map, int x, int y, int z,
                                Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(target),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier))
      : "memory");
}

// The same for a map of five axes, the innermost first.
__device__ inline void load_box(u32 target, const TensorMap& map, const int (&at)[5],
                                Mbarrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(target),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(barrier))
      : "memory");
}

// A box of three axes, into the cluster's first BLOCKS blocks and onto each one's `barrier`.
template <int BLOCKS>
__device__ void broadcast_box(u32 target, const TensorMap& map, int x, int y, int z,
                              Mbarrier* barrier) {
  if constexpr (BLOCKS == 1) {
    load_box(target, map, x, y, z, barrier);
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "h"(u16((1 << BLOCKS) - 1))
        : "memory");
  }
}

// Each thread that wrote shared memory calls this, before the barrier after which the copy engine
// or `wgmma` reads it.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_box(const TensorMap& map, int x, int y, int z, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source)
      : "memory");
}

// Waits until all of this thread's `store_box` calls but the last PENDING have read their source.
template <int PENDING>
__device__ void await_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

}  // namespace rafters
