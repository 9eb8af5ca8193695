// Loads and stores of a task's slots in global memory, with signs and padding.
#pragma once
#include <rafters/ptx/memory.cuh>

#include "layout.cuh"
#include "packed.cuh"

// `first` is added to each slot's offset.
template <class R>
__device__ Packed<Source, R::SLOTS> load_slots(const Location& location, u32 first = 0) {
  constexpr int PACK = min_of<int>(R::PACK, SOURCE_PACK);
  const i64 stride = SOURCE_STRIDED ? location.arguments.source.column : 1;
  const i64 end = location.arguments.width - location.column;
  const Source* source = keep_in_register(location.tensors.source + location.source);
  Packed<Source, R::SLOTS> slots;
#pragma unroll
  for (int slot = 0; slot < R::SLOTS; slot += PACK) {
    const i64 column = column_of(first + R::offset(slot));
    Pack<Source, PACK> pack{};
    if (!PADS || column < end) pack = ld_global<PACK>(source + column * stride);
    slots.set(slot, pack);
  }
  return slots;
}

template <class R>
__device__ void store_slots(const Location& location, const Packed<Target, R::SLOTS>& slots) {
  constexpr int PACK = min_of<int>(R::PACK, TARGET_PACK);
  const i64 stride = TARGET_STRIDED ? location.arguments.target.column : 1;
  const i64 end = location.arguments.width - location.column;
  Target* target = keep_in_register(location.tensors.target + location.target);
#pragma unroll
  for (int slot = 0; slot < R::SLOTS; slot += PACK) {
    const i64 column = column_of(R::offset(slot));
    if (!TRUNCATES || column < end) {
      st_global(target + column * stride, slots.template get<PACK>(slot));
    }
  }
}

// What shared memory leaves of L1 limits the loads in flight. They are shorter if they hit L2, so a
// block prefetches the tile that is PREFETCH_TILES after its own, from a contiguous source.
__device__ inline void prefetch_later_tile(const Tile& tile) {
  const u64 later = tile.number + PREFETCH_TILES;
  if (PREFETCH_TILES && threadIdx.x == 0 && (later + 1) * SEGMENTS <= tile.arguments.segments) {
    const u64 first = later * TILE + blockIdx.x % CLUSTER * PART;
    prefetch_l2_bulk(tile.tensors.source + first, PART * sizeof(Source));
  }
}

// Multiplies in T, which is exact for +1 and -1.
template <class R, class T>
__device__ void apply_signs(Packed<T, R::SLOTS>& slots, const Location& location, u32 first = 0) {
  constexpr int PACK = min_of<int>(R::PACK, SIGN_PACK);
  const i64 stride = SIGN_PACK > 1 ? 1 : location.arguments.sign_stride;
  const Sign* signs = location.tensors.signs + location.column * stride;
  const auto address = [&](int slot) {
    return signs + column_of(first + R::offset(slot)) * stride;
  };
  Packed<T, R::SLOTS> factors;
  if constexpr (is_same<Sign, T>) {
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += PACK) {
      factors.set(slot, ld_global<PACK>(address(slot)));
    }
  } else {
    struct alignas(PACK * sizeof(Sign)) SignPack {
      Sign signs[PACK];
    };
    float values[R::SLOTS];
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += PACK) {
      const SignPack pack = *reinterpret_cast<const SignPack*>(address(slot));
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[slot + i] = as_float(pack.signs[i]);
    }
    factors = Packed<T, R::SLOTS>::from(values);
  }
  slots.multiply(factors);
}
