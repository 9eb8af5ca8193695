// A task's slots in global memory: values, signs and padding. `first` is added to their offsets.
#pragma once
#include <rafters/memory.cuh>

#include "layout.cuh"
#include "packed.cuh"

namespace hadamard {

template <class R>
__device__ Packed<Source, R::SLOTS> load_slots(const Place& place, u32 first = 0) {
  constexpr int RUN = smaller<int>(R::RUN, SOURCE_RUN);
  const i64 stride = SOURCE_STRIDED ? place.arguments.source.column_stride : 1;
  const i64 end = place.arguments.width - place.column;
  const Source* source = pinned(place.tensors.source + place.source);
  Packed<Source, R::SLOTS> slots;
#pragma unroll
  for (int slot = 0; slot < R::SLOTS; slot += RUN) {
    const i64 column = column_of(first + R::offset(slot));
    Pack<Source, RUN> pack{};
    if (!PADS || column < end) pack = load<RUN>(source + column * stride);
    slots.set(slot, pack);
  }
  return slots;
}

template <class R>
__device__ void store_slots(const Place& place, const Packed<Target, R::SLOTS>& slots) {
  constexpr int RUN = smaller<int>(R::RUN, TARGET_RUN);
  const i64 stride = TARGET_STRIDED ? place.arguments.target.column_stride : 1;
  const i64 end = place.arguments.width - place.column;
  Target* target = pinned(place.tensors.target + place.target);
#pragma unroll
  for (int slot = 0; slot < R::SLOTS; slot += RUN) {
    const i64 column = column_of(R::offset(slot));
    if (!CUTS || column < end) store(target + column * stride, slots.template get<RUN>(slot));
  }
}

// Loads in flight are limited by what shared memory leaves of L1. Finding their data in L2 makes
// them short, so a block asks for the tile that is AHEAD of its own. The source is contiguous.
__device__ inline void prefetch_after(const Tile& tile) {
  const u64 later = tile.number + AHEAD;
  if (AHEAD && threadIdx.x == 0 && (later + 1) * SEGMENTS <= tile.arguments.segments) {
    const u64 first = later * TILE + blockIdx.x % CLUSTER * PART;
    prefetch(tile.tensors.source + first, PART * sizeof(Source));
  }
}

// In T, which is exact for +1 and -1.
template <class R, class T>
__device__ void apply_signs(Packed<T, R::SLOTS>& slots, const Place& place, u32 first = 0) {
  constexpr int RUN = smaller<int>(R::RUN, SIGN_RUN);
  const i64 stride = SIGN_RUN > 1 ? 1 : place.arguments.sign_stride;
  const Sign* signs = place.tensors.signs + place.column * stride;
  const auto address = [&](int slot) {
    return signs + column_of(first + R::offset(slot)) * stride;
  };
  Packed<T, R::SLOTS> factors;
  if constexpr (is_same<Sign, T>) {
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += RUN) factors.set(slot, load<RUN>(address(slot)));
  } else {
    struct alignas(RUN * sizeof(Sign)) Run {
      Sign signs[RUN];
    };
    float values[R::SLOTS];
#pragma unroll
    for (int slot = 0; slot < R::SLOTS; slot += RUN) {
      const Run run = *reinterpret_cast<const Run*>(address(slot));
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[slot + i] = as_float(run.signs[i]);
    }
    factors = Packed<T, R::SLOTS>::from(values);
  }
  slots.multiply(factors);
}

}  // namespace hadamard
