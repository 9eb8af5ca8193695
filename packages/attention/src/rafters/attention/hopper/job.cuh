// A job is one tile of one head's queries, with the box of keys that they see.
//
// Tiles end where their box does, and any excess lies before it. So no tile passes the end of its
// dilation group, which the copy engine does not know. Before the start, it gives zeros.
#pragma once
#include "arguments.cuh"

struct Span {
  int first, end;
};

// Of keys: a box of the grid, or after the last of those, a run of additional keys.
struct Tile {
  int corner[RANK];
  bool is_additional;
};

struct Job {
  const Arguments& arguments;
  int batch, head, key_head;
  int group[RANK], length[RANK];  // of the dilation group
  Span queries[RANK];
  Span keys[RANK];  // whole tiles
  int steps = 1;    // tiles of keys

  // Jobs that share keys have adjacent numbers.
  __device__ Job(u32 number, const Arguments& arguments) : arguments(arguments) {
    const auto take_digit = [&](u32 base) -> int {
      const u32 digit = number % base;
      number /= base;
      return digit;
    };
    const int member = take_digit(arguments.shared);
    int tile[RANK];
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) tile[a] = take_digit(arguments.axes[a].tiles);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      group[a] = take_digit(arguments.axes[a].dilation);
      locate(a, tile[a]);
    }
    key_head = take_digit(arguments.key_heads);
    head = key_head * arguments.shared + member;
    batch = number;
    if (config::HAS_MORE) steps += more_steps();
  }

  // A short dilation group may lack its last tile.
  __device__ bool exists() const {
    bool all = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) all &= queries[a].first < queries[a].end;
    return all;
  }

  __device__ int query_corner(int a) const { return queries[a].end - arguments.axes[a].queries; }

  __device__ Span keys_of(int query, int a) const {
    const Axis& axis = arguments.axes[a];
    const bool is_causal = config::CAUSAL >> a & 1;
    const int leader = u32(query) / axis.stride * axis.stride;
    const int offset = is_causal ? axis.stride - axis.size : axis.stride / 2 - axis.size / 2;
    const int first = max(min(leader + offset, length[a] - axis.size), 0);
    return {first, is_causal ? query + 1 : first + axis.size};
  }

  __device__ Tile first_tile() const {
    Tile tile = {};
#pragma unroll
    for (int a = 0; a < RANK; ++a) tile.corner[a] = keys[a].first;
    return tile;
  }

  __device__ Tile after(Tile tile) const {
    if (config::HAS_MORE && tile.is_additional) return {{tile.corner[0] + arguments.keys}, true};
    bool carries = true;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      if (carries) tile.corner[a] += arguments.axes[a].keys;
      carries = tile.corner[a] == keys[a].end;
      if (carries) tile.corner[a] = keys[a].first;
    }
    if (!config::HAS_MORE || !carries) return tile;
    return {{arguments.more - more_steps() * arguments.keys}, true};
  }

  // On a map's first axis.
  __device__ int offset(const Offsets& offsets, int of_head) const {
    int sum = of_head * offsets.head;
#pragma unroll
    for (int a = 0; a < RANK; ++a) sum += group[a] * offsets.group[a];
    return sum;
  }

 private:
  __device__ int more_steps() const {
    return u32(arguments.more + arguments.keys - 1) / arguments.keys;
  }

  __device__ void locate(int a, int tile) {
    const Axis& axis = arguments.axes[a];
    length[a] = u32(axis.length - group[a] + axis.dilation - 1) / axis.dilation;
    queries[a] = {tile * axis.queries, min((tile + 1) * axis.queries, length[a])};
    const Span low = keys_of(queries[a].first, a), high = keys_of(queries[a].end - 1, a);
    const int count = u32(high.end - low.first + axis.keys - 1) / axis.keys;
    keys[a] = {high.end - count * axis.keys, high.end};
    steps *= count;
  }
};
