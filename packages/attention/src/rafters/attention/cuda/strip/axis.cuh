// Tiles and halos along one axis, in positions of one dilation group.
//
// A kernel's own tokens are those whose results it writes: queries, or with OWNS_KEYS keys. Their
// halo is all tokens of the other kind that they meet. A warp owns a tile, and reads a box that
// contains the tile's halo. A block stages the boxes of all its warps in shared memory.
#pragma once
#include "../window.cuh"
#include "arguments.cuh"

template <int A>
struct Axis {
  static constexpr bool EXISTS = HAS_AXIS<A>;
  static constexpr int SIZE = config::SIZE[A], STRIDE = config::STRIDE[A];
  static constexpr int TILE = config::TILE[A];
  // A box of keys has this size. A box of queries is longer near a border: a multiple of it.
  static constexpr int BOX = config::BOX[A];

  int group = 0, length = 1, warps = 1, warp = 0;

  // Takes this axis's digits off the index of the block and of the warp.
  __device__ void locate(const Arguments& arguments, u32& block_digits, u32& warp_digits) {
    if constexpr (EXISTS) {
      const u32 dilation = arguments.dilation[A];
      group = pop_digit(block_digits, dilation);
      length = group_length(arguments.length[A], group, dilation);
      warps = arguments.tiles[A];
      warp = pop_digit(warp_digits, warps);
    }
  }

  // What one own token meets.
  __device__ Range window(int own) const {
    if constexpr (!EXISTS) return {0, 1};
    return OWNS_KEYS ? queries_of(own, length, SIZE, STRIDE, A) : keys(own);
  }

  __device__ Range keys(int query) const {
    return keys_of(query, length, int(SIZE), int(STRIDE), A);
  }

  // From a halo's position to that of its token.
  __device__ int to_grid(int position) const { return wrap_offset(position, length, A); }

  // Where this warp's tile starts. That may be past the end.
  __device__ int tile(int block) const { return EXISTS ? (block * warps + warp) * TILE : 0; }

  __device__ Range halo(int tile) const {
    return {window(tile).first, window(min(tile + TILE, length) - 1).end};
  }

  __device__ Range box_of_keys(int tile) const {
    const Range keys = halo(tile);
    int first = wraps(A) ? keys.first : max(min(keys.first, length - BOX), 0);
    if constexpr (A == ROWS && BIAS_GRADIENT) {
      // Bias gradients stay in registers while the box keeps its offset from the tile, so it may
      // cross a border.
      first = max(min(tile - (is_causal(A) ? SIZE - 1 : SIZE / 2), keys.first), keys.end - BOX);
    }
    return {first, first + BOX};
  }

  __device__ static int padded(int size) { return u32(size + BOX - 1) / BOX * BOX; }

  // A tile's box. It must end by `staged_end`, the last position in shared memory.
  __device__ Range box(int tile, int staged_end) const {
    if constexpr (!EXISTS) return {0, 1};
    if constexpr (!OWNS_KEYS) return box_of_keys(tile);
    const Range queries = halo(tile);
    const int size = padded(queries.size()), first = min(queries.first, staged_end - size);
    return {first, first + size};
  }

  // The positions that a block must stage. Neither end falls as `block` grows, but for the padding.
  __device__ Range staged(int block) const {
    if constexpr (!EXISTS) return {0, 1};
    const int last_tile = u32(length - 1) / TILE * TILE, start = block * warps * TILE;
    const int first = min(start, last_tile), last = min(start + (warps - 1) * TILE, last_tile);
    if constexpr (!OWNS_KEYS) return {box_of_keys(first).first, box_of_keys(last).end};
    const Range queries = {halo(first).first, halo(last).end};
    return {queries.first, A == ROWS ? queries.first + padded(queries.size()) : queries.end};
  }
};
