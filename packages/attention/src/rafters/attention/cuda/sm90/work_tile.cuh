// A work tile is one tile of one head's queries, with the key tiles that cover its halo.
//
// Tiles are aligned to the end of what they cover, and any excess lies before the start. So no tile
// passes the end of its dilation group, which TMA does not know. Before position 0, it reads zeros.
#pragma once
#include "../window.cuh"
#include "arguments.cuh"

// A box of the grid's keys or, after the last of those, a run of extra keys.
struct KeyTile {
  int corner[RANK];
  bool is_extra;
};

struct WorkTile {
  const Arguments& arguments;
  int batch, head, key_head;
  int group[RANK], length[RANK];  // of the dilation group
  Range queries[RANK];
  Range keys[RANK];  // whole tiles
  int steps = 1;     // tiles of keys

  // Work tiles that share keys have adjacent indices.
  __device__ WorkTile(u32 index, const Arguments& arguments) : arguments(arguments) {
    const int gqa_index = pop_digit(index, arguments.gqa_group);
    int tile[RANK];
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) tile[a] = pop_digit(index, arguments.axes[a].tiles);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      group[a] = pop_digit(index, arguments.axes[a].dilation);
      locate(a, tile[a]);
    }
    key_head = pop_digit(index, arguments.key_heads);
    head = key_head * arguments.gqa_group + gqa_index;
    batch = index;
    if (HAS_EXTRA) steps += extra_steps();
  }

  // A short dilation group may lack its last tile.
  __device__ bool exists() const {
    bool all = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) all &= queries[a].first < queries[a].end;
    return all;
  }

  __device__ int query_corner(int a) const { return queries[a].end - arguments.axes[a].queries; }

  __device__ Range keys_of(int query, int a) const {
    const Axis& axis = arguments.axes[a];
    return ::keys_of(query, length[a], axis.size, axis.stride, CAUSAL >> a & 1);
  }

  __device__ KeyTile first_tile() const {
    KeyTile tile = {};
#pragma unroll
    for (int a = 0; a < RANK; ++a) tile.corner[a] = keys[a].first;
    return tile;
  }

  __device__ KeyTile next_tile(KeyTile tile) const {
    if (HAS_EXTRA && tile.is_extra) return {{tile.corner[0] + arguments.keys}, true};
    bool carries = true;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      if (carries) tile.corner[a] += arguments.axes[a].keys;
      carries = tile.corner[a] == keys[a].end;
      if (carries) tile.corner[a] = keys[a].first;
    }
    if (!HAS_EXTRA || !carries) return tile;
    return {{arguments.extra_keys - extra_steps() * arguments.keys}, true};
  }

  // The first coordinate of a tensor map.
  __device__ int offset(const Offsets& offsets, int of_head) const {
    int sum = of_head * offsets.head;
#pragma unroll
    for (int a = 0; a < RANK; ++a) sum += group[a] * offsets.group[a];
    return sum;
  }

 private:
  __device__ int extra_steps() const {
    return u32(arguments.extra_keys + arguments.keys - 1) / arguments.keys;
  }

  __device__ void locate(int a, int tile) {
    const Axis& axis = arguments.axes[a];
    length[a] = group_length(axis.length, group[a], axis.dilation);
    queries[a] = {tile * axis.queries, min((tile + 1) * axis.queries, length[a])};
    const Range low = keys_of(queries[a].first, a), high = keys_of(queries[a].end - 1, a);
    const int count = u32(high.end - low.first + axis.keys - 1) / axis.keys;
    keys[a] = {high.end - count * axis.keys, high.end};
    steps *= count;
  }
};
