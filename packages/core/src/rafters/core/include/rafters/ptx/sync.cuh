// Warp indices, named barriers, register reallocation, and programmatic dependent launch (PDL).
#pragma once
#include <rafters/numeric.cuh>

namespace rafters {

constexpr int WARP = 32, WARPGROUP = 4 * WARP;
constexpr u32 FULL_MASK = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int warp_index() { return threadIdx.x / WARP; }
__device__ inline int warp_count() { return blockDim.x / WARP; }

// Tells the compiler that all lanes hold the same `value`, so that it can use a uniform register.
__device__ inline u32 warp_uniform(u32 value) { return __shfl_sync(FULL_MASK, value, 0); }

// A named barrier among THREADS threads. A block has 16, and `__syncthreads` uses number 0.
template <int THREADS>
__device__ void bar_sync(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// As `__syncthreads_or`, but warps may call it from different places.
__device__ inline bool barrier_or(bool predicate) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(u32(predicate))
      : "memory");
  return any;
}

template <int THREADS>
__device__ void bar_arrive(u32 barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// Lets another warp issue. In a run of independent arithmetic a warp keeps its scheduler, and a
// neighbour's next `wgmma` waits. PTX has no instruction for this, but ptxas sets the yield flag on
// `pmevent`, which only bumps a profiler's counter, and moves no instruction across it.
__device__ inline void yield_warp() { asm volatile("pmevent 0;"); }

// A warpgroup gives up registers, or takes those given up. ptxas honours this only under
// `__launch_bounds__(threads, 1)`, and with the warpgroups' roles as branches of one if/else.
template <int REGISTERS>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Under PDL a kernel starts while the previous one still runs. This waits until that one has ended,
// so it must come before the first access to global memory.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start now, if it was launched with PDL.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace rafters
