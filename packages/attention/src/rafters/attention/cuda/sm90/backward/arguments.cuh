// The backward's parameters. launch.py fills them, and has the settings.
#pragma once
#include "../bias.cuh"

// What the dQ pass leaves of each query for the other passes.
struct alignas(8) Statistics {
  float lse, delta;
};

// A pass multiplies pairs of tensors: (Q, dO) with (K, V). `own` is one pair and `halo` the other.
struct Tensors {
  char *own[2], *halo[2], *extra[2], *out, *mask, *rpb;
  const float *lse, *grad_lse;  // the second may be null
  Statistics* statistics;
  T* gradients[2];     // dQ alone, or dK and dV
  float* parts[2];     // null, or under OWNS_EXTRA their partial sums: [parts, B, M, Hkv, D]
  float* drpb_parts;   // with BIAS_GRADIENT, a table for each block
  u32* tile_counters;  // null, or one for dQ and one for dK and dV, which start at 0
};

struct Arguments {
  Strides gradients[2], lse, grad_lse, statistics, own[2], halo[2], extra[2], out, mask;
  BiasTable rpb;
  Geometry geometry;
  float scale;
};

constexpr int GRADIENTS = OWNS_KEYS ? 2 : 1;

// Of the first or the second tensor of a pair.
template <int I>
constexpr int DIM = I == 0 ? D : DV;
