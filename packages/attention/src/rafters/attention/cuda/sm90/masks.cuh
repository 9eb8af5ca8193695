// The mask: which tokens of a halo tile each own token meets. The producer builds it, a thread for
// each row, and the consumers apply it.
//
// A tile's shape is not compiled in. For each axis and each position p along it, a suffix mask has
// the tile's tokens that lie at p or beyond. On one axis, a window is the difference of two of
// them.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/wgmma.cuh>

#include "row.cuh"

static_assert(TILE_M == WARPGROUP);

// A quad of consumer lanes shares a row of scores. Each lane has a bit for each of its scores.
using Bits = conditional_t<(TILE_N <= 128), u32, u64>;
constexpr Bits ALL_BITS = ~Bits(0) >> (8 * sizeof(Bits) - TILE_N / 4);

struct alignas(16) RowMask {
  Bits lanes[4];
};

// The keys of a halo tile that `key_mask` shows.
struct ShownKeys {
  static_assert(!HIDES_KEYS || sizeof(Bits) == 4);
  u32 lanes[4];

  // All producer threads call this, for their `located_row`.
  __device__ void set(u32 is_shown) {
    const u32 bits = __ballot_sync(FULL_MASK, is_shown);
    if (lane_index() == 0) lanes[warp_index()] = bits;
  }
};

// The whole block calls this, before a barrier. Axis RANK is that of the extra keys.
__device__ inline void fill_suffix_masks(RowMask* suffix_masks, const Geometry& geometry) {
  const int quad_lane = warp_index() % 4;
  int inner = geometry.halo, first = 0;
#pragma unroll
  for (int a = 0; a < RANK + HAS_EXTRA; ++a) {
    const int side = a < RANK ? geometry.axes[a].halo : geometry.halo;
    inner = a < RANK ? u32(inner) / side : 1;
    int positions[2];  // of the tokens that have this lane's bit in each word
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const int token = word * 128 + lane_index() / 2 * 8 + quad_lane * 2 + lane_index() % 2;
      positions[word] = token < geometry.halo ? int(u32(token) / inner % side) : -1;
    }
    for (int p = warp_uniform(warp_index() / 4); p <= side; p += CONSUMERS + 1) {
      const u64 low = __ballot_sync(FULL_MASK, positions[0] >= p);
      const u64 high = __ballot_sync(FULL_MASK, positions[1] >= p);
      if (lane_index() == 0) suffix_masks[first + p].lanes[quad_lane] = high << 32 | low;
    }
    first += side + 1;
  }
}

__device__ inline RowMask row_mask(const Window& window, const HaloTile& tile,
                                   const RowMask* suffix_masks, const WorkTile& work) {
  RowMask mask = {{ALL_BITS, ALL_BITS, ALL_BITS, ALL_BITS}};
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    const int side = work.geometry.axes[a].halo;
    const int first = min(max(window.axes[a].first - tile.corner[a], 0), side);
    const int end =
        min(max(work.end_in_piece(tile, a, window.axes[a].end) - tile.corner[a], 0), side);
    if (a == 0 && work.geometry.halo < TILE_N || __any_sync(FULL_MASK, end - first < side)) {
      const RowMask from_first = suffix_masks[first], from_end = suffix_masks[end];
#pragma unroll
      for (int i = 0; i < 4; ++i) mask.lanes[i] &= from_first.lanes[i] & ~from_end.lanes[i];
    }
    suffix_masks += side + 1;
  }
  if (HAS_EXTRA && tile.is_extra) mask = suffix_masks[max(-tile.corner[0], 0)];
  return mask;
}

// A bit for each of a consumer thread's scores in a halo tile.
struct Mask {
  static constexpr int BITS = TILE_N / 4, WORDS = sizeof(Bits) / 4;

  u32 visible[2][WORDS];  // ptxas tests seven bits at once only in words that were loaded singly

  __device__ Mask(const RowMask (&rows)[TILE_M], const ShownKeys* keys, u32 stage) {
    const auto* warp_bits = reinterpret_cast<const Bits*>(rows + (warp_index() - 4) * 16);
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i) {
      const int r = i % 2, word = i / 2;
      const Bits* bits = warp_bits + r * WARP + lane_index();
      visible[r][word] = reinterpret_cast<const u32*>(bits)[word];
      if (HIDES_KEYS) visible[r][word] &= keys[stage].lanes[lane_index() % 4];
    }
  }

  // Of value `i` of the lane's accumulator.
  __device__ bool shows(int i) const {
    const int bit = i / 4 * 2 + i % 2;
    return visible[i / 2 % 2][bit / 32] >> bit % 32 & 1;
  }

  // Applies bits FIRST to END - 1 of both rows.
  template <int FIRST = 0, int END = BITS>
  __device__ void apply(Accumulator<TILE_N>& scores) const {
#pragma unroll
    for (int i = 2 * FIRST; i < (END + 7) / 8 * 16; ++i) {  // a byte of each row in turn
      const int r = i / 8 % 2, bit = i / 16 * 8 + i % 8;
      if (bit >= END) continue;
      float& score = scores[bit / 2 * 4 + r * 2 + bit % 2];
      score = visible[r][bit / 32] >> bit % 32 & 1 ? score : -infinity();
    }
  }
};
