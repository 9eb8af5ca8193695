// What the kernel is told. `plans.py` lists the tensors, and `arguments.py` packs the rest.
#pragma once
#include <rafters/pipeline.cuh>
#include <rafters/wgmma.cuh>

using namespace rafters;
using config::D, config::KEYS, config::RANK, config::T;

constexpr int CONSUMERS = 2;             // warpgroups
constexpr int QUERIES = 64 * CONSUMERS;  // at most, in a tile; as KEYS

// The inputs are read through their maps.
struct Tensors {
  char *q, *k, *v, *more_k, *more_v;
  T* out;
  float* lse;
  u32* tickets;  // null, or a counter that starts at 0
};

// Positions count within a dilation group.
struct Axis {
  int length, size, stride, dilation;
  int queries, keys;  // a tile's sides
  u32 tiles;          // of queries, in the longest group
};

// A map's axes are: an offset in elements, the three of a dilation group, and the batch. The offset
// picks the head, the group and the channels.
struct Offsets {
  int head, group[3];
};

struct Strides {
  i64 batch, head, axes[3];
};

struct Arguments {
  Strides out, lse;
  Offsets q, k, v, more_k, more_v;
  Axis axes[3];       // the first RANK of them, the outermost first
  int queries, keys;  // in a tile
  int key_heads;
  int shared;  // query heads per key head
  int more;    // additional keys
  u32 jobs;
  float scale;
};

struct Maps {
  const TensorMap &q, &k, &v, &more_k, &more_v;
};
