// The forward's parameters. launch.py fills them, and has the settings.
#pragma once
#include "../bias.cuh"

struct Tensors {
  char *q, *k, *v, *extra_k, *extra_v, *mask, *rpb;
  T* out;
  float* lse;
  const uint4* hidden_flags;  // from hidden_values.cu: four for each lane
  u32* tile_counter;          // null, or a counter that starts at 0
};

struct Arguments {
  Strides q, k, v, extra_k, extra_v, mask, out, lse;
  BiasTable rpb;
  Geometry geometry;
  float scale;
};
