// What follows the last round: rounding, signs, quantisation and the stores.
#pragma once
#include "codes.cuh"
#include "global.cuh"
#include "shared.cuh"

// `take` gets each of a thread's COUNT pieces of a tile: round R's slots at some origin.
template <class R, int COUNT>
struct Epilogue {
  // A quantisation group's amax is reduced in a thread, then over lanes, then if need be through
  // shared memory. In that case the pieces wait in registers until `close`.
  static constexpr u32 ALIGNED = lowest_bit(GROUP | (OUTPUTS ? 1 << BITS : TILE)) - 1;
  static constexpr int GROUP_SLOTS = 1 << popcount(R::REGISTERS & ALIGNED);
  static constexpr int GROUP_LANES = min_of(1 << popcount(~R::REGISTERS & ALIGNED), WARP);
  static constexpr bool AMAX_IN_SMEM = GROUP > (GROUP_SLOTS * GROUP_LANES);

  const Tile& tile;
  struct Piece {
    Packed<Result, R::SLOTS> values;
    u32 origin;
    bool is_valid = false;
  } held[AMAX_IN_SMEM ? COUNT : 1];

  __device__ explicit Epilogue(const Tile& tile) : tile(tile) {}

  __device__ static u32* amaxes() { return reinterpret_cast<u32*>(memory) + AMAX_OFFSET; }

  // A barrier must follow.
  __device__ static void clear_amaxes() {
    if constexpr (AMAX_IN_SMEM) {
      for (u32 i = threadIdx.x; i < TILE / GROUP; i += THREADS) amaxes()[i] = 0;
    }
  }

  __device__ void take(int i, float (&values)[R::SLOTS], u32 origin, bool is_valid) {
    const Location location(tile, origin);
#pragma unroll
    for (float& value : values) value *= tile.arguments.post_scale;
    Piece piece{Packed<Result, R::SLOTS>::from(values), origin, is_valid && location.exists};
    if constexpr (SIGNS_LAST) apply_signs<R>(piece.values, location);

    if constexpr (GROUP == 0) {
      if (piece.is_valid) store_slots<R>(location, piece.values);
    } else if constexpr (AMAX_IN_SMEM) {
      held[i] = piece;
#pragma unroll
      for (int slot = 0; slot < R::SLOTS; slot += GROUP_SLOTS) {
        const u32 amax = warp_amax(piece, slot);
        if (piece.is_valid && threadIdx.x % GROUP_LANES == 0) {
          atomicMax(amaxes() + (origin + R::offset(slot)) / GROUP, amax);
        }
      }
    } else {
      quantize(piece);
    }
  }

  __device__ void close() {
    if constexpr (AMAX_IN_SMEM) {
      __syncthreads();
#pragma unroll
      for (const Piece& piece : held) {
        if (piece.is_valid) quantize(piece);
      }
    }
  }

  __device__ static u32 warp_amax(const Piece& piece, int first) {
    u32 amax = 0;
#pragma unroll
    for (int i = 0; i < GROUP_SLOTS; ++i) amax = max_magnitude(amax, piece.values[first + i]);
    return warp_max<GROUP_LANES>(amax);
  }

  __device__ void quantize(const Piece& piece) const {
    float quotients[R::SLOTS];
    float* scales = tile.tensors.scales + tile.number * (TILE / GROUP);
#pragma unroll
    for (int first = 0; first < R::SLOTS; first += GROUP_SLOTS) {
      const u32 index = piece.origin + R::offset(first);
      const u32 amax = AMAX_IN_SMEM ? amaxes()[index / GROUP] : warp_amax(piece, first);
      const Divisor scale = scale_of<Target, POW2>(amax);
      if (piece.is_valid && index % GROUP == 0) scales[index / GROUP] = scale.value;
#pragma unroll
      for (int i = first; i < first + GROUP_SLOTS; ++i) {
        quotients[i] = scale.divide(piece.values[i]);
      }
    }
    const auto codes = encode<Target>(quotients);
    if (piece.is_valid) store_slots<R>({tile, piece.origin}, codes);
  }
};
