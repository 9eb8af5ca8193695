// The tile in shared memory, where it passes from round to round as float32.
#pragma once
#include <rafters/cluster.cuh>

#include "layout.cuh"

namespace hadamard {

extern __shared__ float4 memory[];

// Bit 2 + i of an index is flipped by the parity of its bits in SWIZZLE[i], which spreads the
// lanes of every round over the banks.
template <int I = 0>
__device__ u32 flips(u32 index) {
  if constexpr (I == 3) {
    return 0;
  } else {
    constexpr u32 MASK = SWIZZLE[I];
    return (__popc(index & MASK) & 1) << (2 + I) | flips<I + 1>(index);
  }
}

constexpr u32 FLIPPED = (SWIZZLE[0] ? 4 : 0) | (SWIZZLE[1] ? 8 : 0) | (SWIZZLE[2] ? 16 : 0);

// A task's slots. Those of different offsets differ by a constant, after one of eight XORs.
struct SharedSlots {
  u32 start;  // in bytes

  __device__ explicit SharedSlots(u32 origin)
      : start(((CLUSTER > 1 ? origin % PART : origin) ^ flips(origin)) * 4) {}

  __device__ float* at(u32 offset) const {
    const u32 low = start ^ ((offset & FLIPPED) ^ flips(offset)) * 4;
    return reinterpret_cast<float*>(reinterpret_cast<char*>(memory) + low) + (offset & ~FLIPPED);
  }

  template <class R>
  __device__ void store(const float (&values)[R::SLOTS], u32 first = 0) const {
    constexpr int RUN = smaller(R::RUN, 4);
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += RUN) {
      float run[RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i) run[i] = values[slot + i];
      using Run = Pack<float, RUN>;
      *reinterpret_cast<Run*>(at(R::offset(slot)) + first) = Run::from(run);
    }
  }

  // The top bits of an index name the block of the cluster that holds it.
  template <class R>
  __device__ void load(float (&values)[R::SLOTS], u32 first = 0) const {
    constexpr int RUN = smaller(R::RUN, 4);
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += RUN) {
      Pack<float, RUN> run;
      if constexpr (R::REGISTERS >= PART) {
        run = load_from_peer<RUN>(R::offset(slot) / PART, at(R::offset(slot) % PART));
      } else {
        run = *reinterpret_cast<const Pack<float, RUN>*>(at(R::offset(slot)) + first);
      }
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[slot + i] = run[i];
    }
  }
};

}  // namespace hadamard
