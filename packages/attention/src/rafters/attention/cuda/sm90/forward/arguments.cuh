// The forward's parameters. launch.py fills them, and has the settings.
#pragma once
#include "../geometry.cuh"

// The inputs are read through their maps.
struct Tensors {
  char *q, *k, *v, *extra_k, *extra_v;
  T* out;
  float* lse;
  u32* tile_counter;  // null, or a counter that starts at 0
};

struct Arguments {
  Strides out, lse;
  Offsets q, k, v, extra_k, extra_v;
  Geometry geometry;
  float scale;
};

struct Maps {
  const TensorMap &q, &k, &v, &extra_k, &extra_v;
};
