// The large-window kernel's parameters. arguments.py fills them; launch.py has the settings.
#pragma once
#include <rafters/pipeline.cuh>
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/wgmma.cuh>
#include <rafters/rows/reduce.cuh>

constexpr int CONSUMERS = 2;            // warpgroups
constexpr int TILE_M = 64 * CONSUMERS;  // queries in a tile, at most; TILE_N is that of keys

// The inputs are read through their maps.
struct Tensors {
  char *q, *k, *v, *extra_k, *extra_v;
  T* out;
  float* lse;
  u32* tile_counter;  // null, or a counter that starts at 0
};

// Positions count within a dilation group.
struct Axis {
  int length, size, stride, dilation;
  int queries, keys;  // a tile's sides
  int tiles;          // of queries, in the longest group
};

// A tensor map's five coordinates are an offset in elements, the position in a dilation group, and
// the batch. The offset selects head, dilation group and channels, with these strides.
struct Offsets {
  int head, group[3];
};

struct Strides {
  i64 batch, head, axes[3];
};

struct Arguments {
  Strides out, lse;
  Offsets q, k, v, extra_k, extra_v;
  Axis axes[3];       // the first RANK of them, the outermost first
  int queries, keys;  // in a tile
  int key_heads;
  int gqa_group;   // query heads per key head
  int extra_keys;  // keys that every query sees
  u32 work_tiles;
  float scale;
};

struct Maps {
  const TensorMap &q, &k, &v, &extra_k, &extra_v;
};
