// Producer-consumer pipelines for warp-specialized kernels, with the names that CUTLASS uses. Each
// stage of shared memory has a `full` and an `empty` mbarrier.
#pragma once
#include <rafters/ptx/mbarrier.cuh>

namespace rafters {

// A thread's position in a pipeline. The producer and each consumer advance their own copy.
template <int STAGES>
struct PipelineState {
  u32 stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Stages that TMA fills. With multicast, each of a cluster's BLOCKS producers writes every block's
// stage, so a stage is empty only once the consumers of all blocks have released it.
template <int STAGES, int BLOCKS = 1>
struct Pipeline {
  using State = PipelineState<STAGES>;
  Mbarrier full[STAGES], empty[STAGES];

  // One thread calls this, before a barrier over the cluster.
  __device__ void init(u32 consumer_warps) {
    for (int i = 0; i < STAGES; ++i) full[i].init(1), empty[i].init(consumer_warps * BLOCKS);
  }

  __device__ void producer_wait(State state) { empty[state.stage].wait(state.phase ^ 1); }

  // Waits for an empty stage, and returns the barrier on which TMA must report its `bytes`.
  __device__ Mbarrier* producer_acquire(State state, u32 bytes) {
    producer_wait(state);
    full[state.stage].arrive_expect_tx(bytes);
    return &full[state.stage];
  }

  __device__ void consumer_wait(State state) { full[state.stage].wait(state.phase); }

  // Each consumer warp calls this. Lane i arrives in block i.
  __device__ void consumer_release(u32 stage) {
    if (lane_index() >= BLOCKS) return;
    BLOCKS == 1 ? empty[stage].arrive() : empty[stage].arrive_remote(lane_index());
  }
};

// Stages that the producer's threads write, and TMA too if it `has_tma`. An arrival orders only its
// own thread's accesses, so every thread arrives: producers with `producer_commit`, after
// `producer_wait` and their writes, and consumers with `consumer_release`.
template <int STAGES>
struct PerThreadPipeline : Pipeline<STAGES> {
  __device__ void init(u32 consumer_threads, u32 producer_threads, bool has_tma = true) {
    for (int i = 0; i < STAGES; ++i) {
      this->full[i].init(has_tma + producer_threads), this->empty[i].init(consumer_threads);
    }
  }

  __device__ void producer_commit(PipelineState<STAGES> state) { this->full[state.stage].arrive(); }
  __device__ void consumer_release(u32 stage) { this->empty[stage].arrive(); }
};

}  // namespace rafters
