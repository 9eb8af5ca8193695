// The parameters of wgmma.cu and merge.cu. wgmma.py fills them.
#pragma once
#include "partial.cuh"

constexpr int STATISTICS = 5;  // floats for each row

// Those that a call lacks are null.
struct Tensors {
  const void *x, *layer_weight, *out;  // reached through their maps
  const T* bias;
  const Weight* weight;  // of the classes
  const Index* target;
  float* statistics;
  const float* grad;  // of the statistics
  Partial* partials;  // for each run and row
};

struct Arguments {
  i64 first_class, ignore_index, weight_stride;
  Scale scale;  // 1 / temperature
  float softcap, inverse_softcap;
  u32 rows, classes, k_tiles;
  u32 row_tiles, runs, run_tiles, group_m;  // a row tile is a cluster's

  // The column of a row's target: IGNORED, or ELSEWHERE if it is none of these classes.
  static constexpr int IGNORED = -2, ELSEWHERE = -1;
  __device__ int target_column(const Index* target, u32 row) const {
    if (row >= rows || target[row] == ignore_index) return IGNORED;
    const i64 column = target[row] - first_class;
    return u64(column) < classes ? column : ELSEWHERE;
  }
};
