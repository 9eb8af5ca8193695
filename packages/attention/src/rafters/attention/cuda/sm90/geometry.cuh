// What the large-window kernels know of the grid and its tiles. geometry.py fills the structs.
//
// A block owns a tile of tokens, whose results it writes: queries or, if OWNS_KEYS, keys. It loops
// over tiles of their halo, which is all tokens of the other kind that they meet. Under OWNS_EXTRA
// it owns extra keys, which every query sees. Under HAS_EXTRA, extra keys end each halo.
#pragma once
#include <rafters/ptx/tma.cuh>

#include "strides.cuh"

constexpr int CONSUMERS = 2;            // warpgroups
constexpr int TILE_M = 64 * CONSUMERS;  // tokens in an own tile, at most; TILE_N in a halo tile
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;

constexpr bool USES_TMA = ACCESS_BYTES == 16;      // see `loads.cuh`
constexpr bool HIDES_KEYS = MASKED && !OWNS_KEYS;  // of halo tiles

// Positions count within a dilation group.
struct Axis {
  int length, size, stride, dilation;
  int own, halo;  // the tiles' sides
  int tiles;      // own tiles in the longest group
};

struct Geometry {
  Axis axes[3];   // the first RANK of them, the outermost first
  int own, halo;  // tokens in a tile
  int key_heads;
  int gqa_group;  // query heads per key head
  int extra_keys;
  u32 work_tiles;
};

// A consumer thread holds two rows of the own tile: r is 0 or 1. Warpgroup 0 is the producer.
__device__ inline u32 own_row(int r) { return (warp_index() - 4) * 16 + lane_index() / 4 + 8 * r; }
