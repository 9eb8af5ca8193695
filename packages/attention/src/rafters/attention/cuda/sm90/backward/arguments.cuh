// The backward's parameters. launch.py fills them, and has the settings.
#pragma once
#include "../geometry.cuh"

// What the dQ pass leaves of each query for the other passes.
struct alignas(8) Statistics {
  float lse, delta;
};

// A pass multiplies pairs of tensors: (Q, dO) with (K, V). `own` is one pair and `halo` the other.
// Those, and `extra` and `out`, are read through their maps.
struct Tensors {
  char *own[2], *halo[2], *extra[2], *out;
  const float *lse, *grad_lse;  // the second may be null
  Statistics* statistics;
  T* gradients[2];     // dQ alone, or dK and dV
  float* parts[2];     // null, or under OWNS_EXTRA their partial sums: [parts, B, M, Hkv, D]
  u32* tile_counters;  // null, or one for dQ and one for dK and dV, which start at 0
};

struct Arguments {
  Strides gradients[2], lse, grad_lse, statistics;
  Offsets own[2], halo[2], extra[2], out;
  Geometry geometry;
  float scale;
};

struct Maps {
  const TensorMap *own[2], *halo[2], *extra[2], *out;
};

constexpr int GRADIENTS = OWNS_KEYS ? 2 : 1;
