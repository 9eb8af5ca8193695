// The token of a halo tile that a producer thread locates, to copy it or to read its `key_mask`.
#pragma once
#include "work_tile.cuh"

// The row of a tile that a lane of the producer locates. Warp w has those of lane w of each quad of
// consumers, so its ballot is a word of their mask.
__device__ inline u32 located_row(u32 lane = lane_index()) {
  return lane / 2 * 8 + warp_index() * 2 + lane % 2;
}

// The token in this lane's `located_row` of a halo tile.
struct HaloToken {
  const HaloTile& tile;
  const WorkTile& work;
  int position[RANK] = {};
  bool exists;

  // `place` is from `place_in_halo_tile`.
  __device__ HaloToken(const HaloTile& tile, const WorkTile& work, u32 place)
      : tile(tile), work(work), exists(located_row() < work.geometry.halo) {
    if (HAS_EXTRA && tile.is_extra) {
      position[0] = tile.corner[0] + located_row(), exists &= position[0] >= 0;
      return;
    }
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const int at = work.grid_corner(tile, a) + (place >> 8 * a & 255);
      position[a] = work.group[a] + at * work.geometry.axes[a].dilation;
      exists &= u32(at) < work.length[a];
    }
  }

  __device__ i64 offset(const Strides& strides) const {
    i64 sum = work.batch * strides.batch + tile.head * strides.head;
#pragma unroll
    for (int a = 0; a < RANK; ++a) sum += position[a] * strides.axes[a];
    return sum;
  }

  // Nonzero if it is shown. The load is awaited only where this is used.
  __device__ u32 read_mask(const char* key_mask, const Strides& strides) const {
    u32 byte = exists;
    if constexpr (HIDES_KEYS) {
      u32 in_image = 0;  // 32 bits save instructions in every tile
#pragma unroll
      for (int a = 0; a < RANK; ++a) in_image += position[a] * u32(strides.axes[a]);
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u8 %0, [%2]; }"
                   : "+r"(byte)
                   : "r"(u32(exists && !(HAS_EXTRA && tile.is_extra))),
                     "l"(key_mask + work.batch * strides.batch + in_image));
    }
    return byte;
  }
};

// A byte for each axis.
__device__ inline u32 place_in_halo_tile(const Geometry& geometry) {
  u32 row = located_row(), place = 0;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) place |= pop_digit(row, geometry.axes[a].halo) << 8 * a;
  return place;
}
