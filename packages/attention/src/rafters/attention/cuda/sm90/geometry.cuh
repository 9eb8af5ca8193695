// What the large-window kernels know of the grid and its tiles. geometry.py fills the structs.
//
// A block owns a tile of tokens, whose results it writes: queries or, if OWNS_KEYS, keys. It loops
// over tiles of their halo, which is all tokens of the other kind that they meet. Under OWNS_EXTRA
// it owns extra keys, which every query sees. Under HAS_EXTRA, extra keys end each halo.
#pragma once
#include <rafters/ptx/tma.cuh>

constexpr int CONSUMERS = 2;            // warpgroups
constexpr int TILE_M = 64 * CONSUMERS;  // tokens in an own tile, at most; TILE_N in a halo tile
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;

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

// A tensor map's five coordinates are an offset in elements, the position in a dilation group, and
// the batch. The offset selects head, dilation group and channels, with these strides.
struct Offsets {
  int head, group[3];
};

// Of a tensor that threads address themselves, in elements.
struct Strides {
  i64 batch, head, axes[3];
};

// A consumer thread holds two rows of the own tile: r is 0 or 1. Warpgroup 0 is the producer.
__device__ inline u32 own_row(int r) { return (warp_index() - 4) * 16 + lane_index() / 4 + 8 * r; }
