// The tile in shared memory, where it passes from round to round as float32.
#pragma once
#include <rafters/ptx/cluster.cuh>

#include "layout.cuh"

extern __shared__ float4 memory[];

// An XOR swizzle: bit 2 + i of an index is flipped by the parity of its bits in SWIZZLE[i].
// banks.py finds masks under which no round has a bank conflict.
template <int I = 0>
__device__ u32 swizzle_bits(u32 index) {
  if constexpr (I == 3) {
    return 0;
  } else {
    constexpr u32 MASK = SWIZZLE[I];
    return (__popc(index & MASK) & 1) << (2 + I) | swizzle_bits<I + 1>(index);
  }
}

constexpr u32 SWIZZLED_BITS = (SWIZZLE[0] ? 4 : 0) | (SWIZZLE[1] ? 8 : 0) | (SWIZZLE[2] ? 16 : 0);

// A task's slots in shared memory. Each address is one of eight swizzled bases plus a constant.
struct SharedSlots {
  u32 start;  // in bytes

  __device__ explicit SharedSlots(u32 origin)
      : start(((CLUSTER > 1 ? origin % PART : origin) ^ swizzle_bits(origin)) * 4) {}

  __device__ float* at(u32 offset) const {
    const u32 low = start ^ ((offset & SWIZZLED_BITS) ^ swizzle_bits(offset)) * 4;
    return reinterpret_cast<float*>(reinterpret_cast<char*>(memory) + low) +
           (offset & ~SWIZZLED_BITS);
  }

  template <class R>
  __device__ void store(const float (&values)[R::SLOTS], u32 first = 0) const {
    constexpr int PACK = min_of(R::PACK, 4);
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += PACK) {
      float pack[PACK];
#pragma unroll
      for (int i = 0; i < PACK; ++i) pack[i] = values[slot + i];
      using Vector = Pack<float, PACK>;
      *reinterpret_cast<Vector*>(at(R::offset(slot)) + first) = Vector::from(pack);
    }
  }

  // The top bits of an index name the block of the cluster that holds it.
  template <class R>
  __device__ void load(float (&values)[R::SLOTS], u32 first = 0) const {
    constexpr int PACK = min_of(R::PACK, 4);
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += PACK) {
      Pack<float, PACK> pack;
      if constexpr (R::REGISTERS >= PART) {
        pack = ld_shared_cluster<PACK>(R::offset(slot) / PART, at(R::offset(slot) % PART));
      } else {
        pack = *reinterpret_cast<const Pack<float, PACK>*>(at(R::offset(slot)) + first);
      }
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[slot + i] = pack[i];
    }
  }
};
