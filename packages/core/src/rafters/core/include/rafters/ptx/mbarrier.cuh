// The asynchronous barrier in shared memory, on which TMA and `st.async` report their bytes.
#pragma once
#include <rafters/ptx/cluster.cuh>

namespace rafters {

// A phase completes once all arrivals and all expected transaction bytes are in.
struct Mbarrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // The current phase also waits for this thread's earlier `cp.async`. That is no arrival.
  __device__ void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once all of this thread's `cp.async` copies so far have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Arrives on the same barrier in block `rank` of the cluster.
  __device__ void arrive_remote(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_shared_rank(this, rank))
                 : "memory");
  }

  __device__ void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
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
          : "r"(address()), "r"(phase_parity)
          : "memory");
    } while (!done);
  }
};

// Writes `target` in block `rank` of the cluster, and reports the bytes on that block's `barrier`.
__device__ inline void st_async(u32 rank, u64* target, u64 value, Mbarrier* barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   map_shared_rank(target, rank)),
               "l"(value), "r"(map_shared_rank(barrier, rank))
               : "memory");
}

__device__ inline void st_async(u32 rank, uint4* target, uint4 value, Mbarrier* barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(map_shared_rank(target, rank)),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(map_shared_rank(barrier, rank))
      : "memory");
}

}  // namespace rafters
