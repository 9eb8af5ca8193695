// Hopper's thread block clusters: barriers, and access to another block's shared memory.
#pragma once
#include <rafters/memory.cuh>

namespace rafters {

// The two halves of a barrier over all threads of the cluster. It publishes `Mbarrier::init`,
// and no other write.
__device__ inline void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A barrier that publishes all writes, at the cost of a fence.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  cluster_wait();
}

// Where block `rank` keeps its own copy of a shared variable.
__device__ inline u32 peer_address(const void* shared, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Reads block `rank`'s copy of `source`.
template <int N>
__device__ Pack<float, N> load_from_peer(u32 rank, const float* source) {
  Pack<float, N> pack;
  u32* w = pack.words;
  const u32 address = peer_address(source, rank);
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

// Lives in shared memory. A phase ends when its arrivals and its expected bytes are all in.
struct Mbarrier {
  u64 state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // On block `rank`'s copy.
  __device__ void arrive_at_peer(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ void wait(u32 phase_parity) {
    u32 done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(phase_parity)
          : "memory");
    } while (!done);
  }
};

// Writes block `rank`'s copy of `target`, and counts 8 bytes on its copy of `barrier`.
__device__ inline void send_to_peer(u32 rank, u64* target, u64 value, Mbarrier* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   peer_address(target, rank)),
               "l"(value), "r"(peer_address(barrier, rank))
               : "memory");
}

// The same for 16 bytes.
__device__ inline void send_to_peer(u32 rank, uint4* target, uint4 value, Mbarrier* barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(peer_address(target, rank)),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(peer_address(barrier, rank))
      : "memory");
}

}  // namespace rafters
