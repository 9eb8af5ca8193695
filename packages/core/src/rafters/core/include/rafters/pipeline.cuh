// Warp specialisation on Hopper: a producer fills a ring of stages, and consumers empty it.
#pragma once
#include <rafters/cluster.cuh>
#include <rafters/warp.cuh>

namespace rafters {

constexpr int WARPGROUP = 4 * WARP;

// The same value, in a form from which the compiler sees that the whole warp holds it.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// A warpgroup gives up registers, or takes those given up. This needs
// `__launch_bounds__(threads, 1)`, and the roles as branches of one if/else.
template <int REGISTERS>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Lives in shared memory. The producers of a cluster's BLOCKS blocks may write each other's stages,
// so a stage is empty once all of their consumers have left it.
template <int STAGES, int BLOCKS = 1>
struct Ring {
  Mbarrier full[STAGES], empty[STAGES];

  // Each party counts its own way round.
  struct Place {
    u32 stage = 0, lap = 0;

    __device__ void advance() {
      if (++stage == STAGES) stage = 0, lap ^= 1;
    }
  };

  // By one thread, before a barrier over the cluster.
  __device__ void init(u32 consumer_warps) {
    for (int i = 0; i < STAGES; ++i) {
      full[i].init(1);
      empty[i].init(consumer_warps * BLOCKS);
    }
  }

  // By the producer. It returns the barrier on which to count the stage's `bytes`.
  __device__ Mbarrier* claim(Place place, u32 bytes) {
    empty[place.stage].wait(place.lap ^ 1);
    full[place.stage].arrive_expecting(bytes);
    return &full[place.stage];
  }

  __device__ void await(Place place) { full[place.stage].wait(place.lap); }

  // By each consumer warp.
  __device__ void leave(u32 stage) {
    if (lane_index() >= BLOCKS) return;
    if constexpr (BLOCKS == 1) {
      empty[stage].arrive();
    } else {
      empty[stage].arrive_at_peer(lane_index());
    }
  }
};

// A ring whose stages the producer's threads write to as well. An arrival orders only its own
// thread's accesses, so here every thread arrives.
template <int STAGES>
struct WrittenRing : Ring<STAGES> {
  using Place = typename Ring<STAGES>::Place;

  __device__ void init(u32 consumer_threads, u32 writing_threads) {
    for (int i = 0; i < STAGES; ++i) {
      this->full[i].init(1 + writing_threads);
      this->empty[i].init(consumer_threads);
    }
  }

  // By each writing thread, before and after it writes.
  __device__ void await_empty(Place place) { this->empty[place.stage].wait(place.lap ^ 1); }
  __device__ void mark_written(Place place) { this->full[place.stage].arrive(); }

  // By each consumer thread.
  __device__ void leave(u32 stage) { this->empty[stage].arrive(); }
};

}  // namespace rafters
