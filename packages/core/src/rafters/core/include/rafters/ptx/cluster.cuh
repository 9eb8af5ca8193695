// Thread block clusters: their barrier, and loads from distributed shared memory.
#pragma once
#include <rafters/ptx/memory.cuh>

namespace rafters {

// The two halves of a barrier over the cluster. It is relaxed: it orders `Mbarrier::init`, and no
// other write.
__device__ inline void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same barrier with release and acquire semantics, which cost a fence.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  cluster_wait();
}

// The address of a shared variable in block `rank` of the cluster.
__device__ inline u32 map_shared_rank(const void* shared, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// The same as a generic pointer, for ordinary loads and stores.
template <class T>
__device__ T* map_generic_rank(T* shared, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

// Reads `source` in block `rank` of the cluster.
template <int N>
__device__ Pack<float, N> ld_shared_cluster(u32 rank, const float* source) {
  Pack<float, N> pack;
  u32* w = pack.words;
  const u32 address = map_shared_rank(source, rank);
  if constexpr (N == 4) {
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (N == 2) {
    asm volatile("ld.shared::cluster.v2.b32 {%0, %1}, [%2];"
                 : "=r"(w[0]), "=r"(w[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
  }
  return pack;
}

}  // namespace rafters
