// A work tile is one own tile of one head, with the halo tiles that it loops over.
//
// Tiles are aligned to the end of what they cover, and any excess lies before the start. So no tile
// passes the end of its dilation group, which TMA does not know. Before position 0, it reads zeros.
//
// A TMA box cannot wrap around, so a wrapped axis's halo is cut at the seams, positions 0 and
// `length`. There all groups end where the tensor map does, and tiles align to each piece's start.
#pragma once
#include "../window.cuh"
#include "geometry.cuh"

// A box of the grid or, after the last of those, a run of extra keys.
struct HaloTile {
  int corner[RANK];
  int head;  // keys meet each query head of their GQA group in turn
  bool is_extra;
};

// Under OWNS_EXTRA, `own` is a box of queries instead: one part of the sum over the whole grid.
struct WorkTile {
  const Geometry& geometry;
  int batch, head, halo_head;
  int group[RANK], length[RANK];  // of the dilation group
  Range own[RANK];
  Range halo[RANK];  // whole tiles, unless the axis wraps
  int steps = 1;     // halo tiles
  // Under OWNS_EXTRA: the first own key, and the number of the box of queries.
  int first_extra, part = 0;

  // Work tiles that share a halo have adjacent indices. With BIAS_GRADIENT, heads come first.
  __device__ WorkTile(u32 index, const Geometry& geometry) : geometry(geometry) {
    const int gqa_index = OWNS_KEYS ? 0 : pop_digit(index, geometry.gqa_group);
    int key_head = BIAS_GRADIENT ? pop_digit(index, geometry.key_heads) : 0;
    if (OWNS_EXTRA) first_extra = TILE_M * pop_digit(index, extra_tiles(TILE_M));
    int tile[RANK];
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) tile[a] = pop_digit(index, geometry.axes[a].tiles);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      group[a] = pop_digit(index, geometry.axes[a].dilation);
      locate(a, tile[a]);
    }
#pragma unroll
    for (int a = 0; a < RANK * OWNS_EXTRA; ++a) part = part * geometry.axes[a].tiles + tile[a];
    if (!BIAS_GRADIENT) key_head = pop_digit(index, geometry.key_heads);
    const int query_head = key_head * geometry.gqa_group + gqa_index;
    head = OWNS_KEYS ? key_head : query_head;
    halo_head = OWNS_KEYS ? query_head : key_head;
    batch = index;
    if (OWNS_KEYS) steps *= geometry.gqa_group;
    if (HAS_EXTRA) steps += extra_tiles(geometry.halo);
  }

  // A short dilation group may lack its last tile.
  __device__ bool exists() const {
    bool all = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) all &= own[a].first < own[a].end;
    return all;
  }

  __device__ int own_corner(int a) const { return own[a].end - geometry.axes[a].own; }

  // What the own token at this position meets along axis `a`.
  __device__ Range window_of(int position, int a) const {
    const Axis& axis = geometry.axes[a];
    if (OWNS_EXTRA) return own[a];
    if (OWNS_KEYS) return queries_of(position, length[a], axis.size, axis.stride, a);
    return keys_of(position, length[a], axis.size, axis.stride, a);
  }

  // The corner's position on the grid.
  __device__ int grid_corner(const HaloTile& tile, int a) const {
    return tile.corner[a] + wrap_offset(tile.corner[a], length[a], a);
  }

  // The end of a range of positions, or an earlier seam. Beyond that the tile holds zeros.
  __device__ int end_in_piece(const HaloTile& tile, int a, int end) const {
    return wraps(a) ? min(end, length[a] - wrap_offset(tile.corner[a], length[a], a)) : end;
  }

  __device__ HaloTile first_tile() const {
    HaloTile tile = {{}, halo_head};
#pragma unroll
    for (int a = 0; a < RANK; ++a) tile.corner[a] = halo[a].first;
    return tile;
  }

  // In row-major order, or else with the outermost axis running fastest.
  template <bool ROW_MAJOR>
  __device__ HaloTile next_tile(HaloTile tile) const {
    if (HAS_EXTRA && tile.is_extra) return {{tile.corner[0] + geometry.halo}, halo_head, true};
    bool carries = true;
#pragma unroll
    for (int i = 0; i < RANK; ++i) {
      const int a = ROW_MAJOR ? RANK - 1 - i : i;
      if (carries) tile.corner[a] = end_in_piece(tile, a, tile.corner[a] + geometry.axes[a].halo);
      carries = wraps(a) ? tile.corner[a] >= halo[a].end : tile.corner[a] == halo[a].end;
      if (carries) tile.corner[a] = halo[a].first;
    }
    if (OWNS_KEYS) tile.head += carries;
    if (!HAS_EXTRA || !carries) return tile;
    return {{geometry.extra_keys - extra_tiles(geometry.halo) * geometry.halo}, halo_head, true};
  }

  // The last coordinate of a tensor map.
  __device__ int offset(const Strides& strides, int of_head, bool is_dilated = true) const {
    u32 sum = batch * u32(strides.batch) + of_head * u32(strides.head);
#pragma unroll
    for (int a = 0; a < RANK * is_dilated; ++a) sum += group[a] * u32(strides.axes[a]);
    return sum;
  }

 private:
  __device__ int extra_tiles(int side) const { return u32(geometry.extra_keys + side - 1) / side; }

  __device__ void locate(int a, int tile) {
    const Axis& axis = geometry.axes[a];
    length[a] = group_length(axis.length, group[a], axis.dilation);
    own[a] = {tile * axis.own, min((tile + 1) * axis.own, length[a])};
    const Range low = window_of(own[a].first, a), high = window_of(own[a].end - 1, a);
    const auto tiles_in = [&](int size) -> int { return u32(size + axis.halo - 1) / axis.halo; };
    if (wraps(a)) {
      const int first = max(low.first, 0), end = min(high.end, length[a]);
      halo[a] = {low.first, high.end};
      steps *= tiles_in(first - low.first) + tiles_in(end - first) + tiles_in(high.end - end);
    } else {
      const int count = tiles_in(high.end - low.first);
      halo[a] = {high.end - count * axis.halo, high.end};
      steps *= count;
    }
  }
};
