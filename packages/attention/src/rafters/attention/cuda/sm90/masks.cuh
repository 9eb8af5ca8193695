// The mask: which keys of a tile a query sees.
//
// A tile's shape is not compiled in. For each axis and each position p along it, a suffix mask has
// the tile's keys that lie at p or beyond. On one axis, a window is the difference of two of those.
#pragma once
#include "storage.cuh"
#include "work_tile.cuh"

// The whole block calls this, before a barrier. Axis RANK is that of the extra keys.
__device__ inline void fill_suffix_masks(SharedStorage& smem, const Arguments& arguments) {
  const int quad_lane = warp_index() % 4;
  int inner = arguments.keys, first = 0;
#pragma unroll
  for (int a = 0; a < RANK + HAS_EXTRA; ++a) {
    const int side = a < RANK ? arguments.axes[a].keys : arguments.keys;
    inner = a < RANK ? u32(inner) / side : 1;
    int positions[2];  // of the keys that have this lane's bit in each word
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const int key = word * 128 + lane_index() / 2 * 8 + quad_lane * 2 + lane_index() % 2;
      positions[word] = key < arguments.keys ? int(u32(key) / inner % side) : -1;
    }
    for (int p = warp_uniform(warp_index() / 4); p <= side; p += CONSUMERS + 1) {
      const u64 low = __ballot_sync(FULL_MASK, positions[0] >= p);
      const u64 high = __ballot_sync(FULL_MASK, positions[1] >= p);
      if (lane_index() == 0) smem.suffix_masks[first + p].lanes[quad_lane] = high << 32 | low;
    }
    first += side + 1;
  }
}

// One query of a work tile: its window and its output. A row without a query borrows a window.
struct Row {
  Range keys[RANK];
  OutputOffsets output;

  __device__ Row(u32 row, const WorkTile& work) {
    const Arguments& arguments = work.arguments;
    const Strides &out = arguments.out, &lse = arguments.lse;
    output.out = work.batch * out.batch + work.head * out.head;
    output.lse = work.batch * lse.batch + work.head * lse.head;
    bool exists = row < arguments.queries;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = arguments.axes[a];
      const int position = work.query_corner(a) + row % axis.queries;
      row /= axis.queries;
      exists &= position >= work.queries[a].first;
      keys[a] = work.keys_of(max(position, work.queries[a].first), a);
      const i64 token = work.group[a] + i64(position) * axis.dilation;
      output.out += token * out.axes[a], output.lse += token * lse.axes[a];
    }
    if (!exists) output.out = -1;
  }

  __device__ KeyMask mask(const KeyTile& tile, const SharedStorage& smem,
                          const Arguments& arguments) const {
    KeyMask mask_bits = {{ALL_BITS, ALL_BITS, ALL_BITS, ALL_BITS}};
    const KeyMask* suffix_masks = smem.suffix_masks;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const int side = arguments.axes[a].keys;
      const int first = min(max(keys[a].first - tile.corner[a], 0), side);
      const int end = min(max(keys[a].end - tile.corner[a], 0), side);
      if (a == 0 && arguments.keys < TILE_N || __any_sync(FULL_MASK, end - first < side)) {
        const KeyMask from_first = suffix_masks[first], from_end = suffix_masks[end];
#pragma unroll
        for (int i = 0; i < 4; ++i) mask_bits.lanes[i] &= from_first.lanes[i] & ~from_end.lanes[i];
      }
      suffix_masks += side + 1;
    }
    if (HAS_EXTRA && tile.is_extra) mask_bits = suffix_masks[max(-tile.corner[0], 0)];
    return mask_bits;
  }
};
