// What follows the last round: rounding, signs, quantisation and the stores.
#pragma once
#include "codes.cuh"
#include "global.cuh"
#include "shared.cuh"

namespace hadamard {

// Takes each of a thread's COUNT pieces of a tile: the slots of round R at some origin.
template <class R, int COUNT>
struct Finish {
  // A group's peak is taken in a thread, then a warp, then shared memory, as far as it takes.
  static constexpr u32 ALIGNED = lowest(GROUP | (OUTPUTS ? 1 << BITS : TILE)) - 1;
  static constexpr int GROUP_SLOTS = 1 << ones(R::REGISTERS & ALIGNED);
  static constexpr int GROUP_LANES = smaller(1 << ones(~R::REGISTERS & ALIGNED), WARP);
  static constexpr bool WAITS = GROUP > GROUP_SLOTS* GROUP_LANES;

  const Tile& tile;
  struct Piece {
    Packed<Result, R::SLOTS> values;
    u32 origin;
    bool is_own = false;
  } held[WAITS ? COUNT : 1];

  __device__ explicit Finish(const Tile& tile) : tile(tile) {}

  __device__ static u32* peaks() { return reinterpret_cast<u32*>(memory) + PEAKS_AT; }

  // A barrier must follow.
  __device__ static void clear_peaks() {
    if constexpr (WAITS) {
      for (u32 i = threadIdx.x; i < TILE / GROUP; i += THREADS) peaks()[i] = 0;
    }
  }

  __device__ void take(int i, float (&values)[R::SLOTS], u32 origin, bool is_own) {
    const Place place(tile, origin);
#pragma unroll
    for (float& value : values) value *= tile.arguments.after;
    Piece piece{Packed<Result, R::SLOTS>::from(values), origin, is_own && place.exists};
    if constexpr (SIGNS_LAST) apply_signs<R>(piece.values, place);

    if constexpr (GROUP == 0) {
      if (piece.is_own) store_slots<R>(place, piece.values);
    } else if constexpr (WAITS) {
      held[i] = piece;
#pragma unroll
      for (int slot = 0; slot < R::SLOTS; slot += GROUP_SLOTS) {
        const u32 peak = peak_in_warp(piece, slot);
        if (piece.is_own && threadIdx.x % GROUP_LANES == 0) {
          atomicMax(peaks() + (origin + R::offset(slot)) / GROUP, peak);
        }
      }
    } else {
      quantize(piece);
    }
  }

  __device__ void close() {
    if constexpr (WAITS) {
      __syncthreads();
#pragma unroll
      for (const Piece& piece : held) {
        if (piece.is_own) quantize(piece);
      }
    }
  }

  __device__ static u32 peak_in_warp(const Piece& piece, int first) {
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < GROUP_SLOTS; ++i) peak = raised(peak, piece.values[first + i]);
    return shared_peak<GROUP_LANES>(peak);
  }

  __device__ void quantize(const Piece& piece) const {
    float quotients[R::SLOTS];
    float* scales = tile.tensors.scales + tile.number * (TILE / GROUP);
#pragma unroll
    for (int first = 0; first < R::SLOTS; first += GROUP_SLOTS) {
      const u32 index = piece.origin + R::offset(first);
      const u32 peak = WAITS ? peaks()[index / GROUP] : peak_in_warp(piece, first);
      const Divisor scale = scale_of<Target, POW2>(peak);
      if (piece.is_own && index % GROUP == 0) scales[index / GROUP] = scale.value;
#pragma unroll
      for (int i = first; i < first + GROUP_SLOTS; ++i) {
        quotients[i] = scale.divide(piece.values[i]);
      }
    }
    const auto codes = encode<Target>(quotients);
    if (piece.is_own) store_slots<R>({tile, piece.origin}, codes);
  }
};

}  // namespace hadamard
