// Windows, tiles and halos along one axis, in positions of one dilation group.
//
// A kernel owns some tokens and reads others: it owns queries and reads keys, or with OWNS_KEYS the
// reverse. A warp owns a tile, and reads a box that holds the tile's halo. A block stages the boxes
// of all its warps.
#pragma once
#include "arguments.cuh"

struct Span {
  int first, end;

  __device__ int size() const { return end - first; }
  __device__ bool holds(int position) const { return u32(position - first) < u32(size()); }
};

__device__ inline int take_digit(u32& digits, u32 base) {
  const u32 digit = digits % base;
  digits /= base;
  return digit;
}

template <int A>
struct Axis {
  static constexpr bool EXISTS = config::RANK > (A == COLUMNS ? 0 : A == ROWS ? 1 : 2);
  static constexpr bool CAUSAL = config::CAUSAL[A];
  static constexpr int SIZE = config::SIZE[A], STRIDE = config::STRIDE[A];
  static constexpr int TILE = config::TILE[A];
  // A box of keys has this size. A box of queries is longer near a border: a multiple of it.
  static constexpr int BOX = config::BOX[A];

  int group = 0, length = 1, warps = 1, warp = 0;

  // Takes its digits off the numbers of the block and of the warp.
  __device__ void locate(const Arguments& arguments, u32& block_digits, u32& warp_digits) {
    if constexpr (EXISTS) {
      const u32 dilation = arguments.dilation[A];
      group = take_digit(block_digits, dilation);
      length = (arguments.length[A] - group + dilation - 1) / dilation;
      warps = arguments.tiles[A];
      warp = take_digit(warp_digits, warps);
    }
  }

  __device__ Span keys_of(int query) const {
    const int leader = u32(query) / STRIDE * STRIDE;
    const int offset = CAUSAL ? STRIDE - SIZE : STRIDE / 2 - SIZE / 2;
    const int first = max(min(leader + offset, length - SIZE), 0);
    return {first, CAUSAL ? query + 1 : first + SIZE};
  }

  __device__ Span queries_of(int key) const {
    const auto leader = [](u32 query) -> int { return query / STRIDE * STRIDE; };
    const int reach = CAUSAL ? SIZE : SIZE / 2 - STRIDE / 2 + STRIDE;
    const int first = CAUSAL ? key : key < SIZE ? 0 : leader(key - SIZE + reach);
    return {first, key >= length - SIZE ? length : min(leader(key + reach), length)};
  }

  __device__ Span reach(int own) const {
    if constexpr (!EXISTS) return {0, 1};
    return config::OWNS_KEYS ? queries_of(own) : keys_of(own);
  }

  // Where this warp's tile starts. That may be past the end.
  __device__ int tile(int block) const { return EXISTS ? (block * warps + warp) * TILE : 0; }

  __device__ Span halo(int tile) const {
    return {reach(tile).first, reach(min(tile + TILE, length) - 1).end};
  }

  __device__ Span box_of_keys(int tile) const {
    const Span keys = halo(tile);
    int first = max(min(keys.first, length - BOX), 0);
    if constexpr (A == ROWS && config::BIAS_GRADIENT) {
      // The sums stay in registers while the box keeps its distance, so it may cross a border.
      first = max(min(tile - (CAUSAL ? SIZE - 1 : SIZE / 2), keys.first), keys.end - BOX);
    }
    return {first, first + BOX};
  }

  __device__ static int padded(int size) { return u32(size + BOX - 1) / BOX * BOX; }

  // Shared memory holds positions up to `staged_end`.
  __device__ Span box(int tile, int staged_end) const {
    if constexpr (!EXISTS) return {0, 1};
    if constexpr (!config::OWNS_KEYS) return box_of_keys(tile);
    const Span queries = halo(tile);
    const int size = padded(queries.size()), first = min(queries.first, staged_end - size);
    return {first, first + size};
  }

  // What a block must stage. Neither end falls as `block` grows, but for the padding.
  __device__ Span staged(int block) const {
    if constexpr (!EXISTS) return {0, 1};
    const int last_tile = u32(length - 1) / TILE * TILE, start = block * warps * TILE;
    const int first = min(start, last_tile), last = min(start + (warps - 1) * TILE, last_tile);
    if constexpr (!config::OWNS_KEYS) return {box_of_keys(first).first, box_of_keys(last).end};
    const Span queries = {halo(first).first, halo(last).end};
    return {queries.first, A == ROWS ? queries.first + padded(queries.size()) : queries.end};
  }
};
