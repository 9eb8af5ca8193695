// A block's shared memory. launch.py counts its bytes.
#pragma once
#include <rafters/pipeline.cuh>

#include "../bias.cuh"
#include "../key_mask.cuh"

// Where a query's results go, in elements. `out` is negative for a row that holds no query.
struct alignas(16) OutputOffsets {
  i64 out, lse;
};

constexpr int QUERY_STAGES = Q_IN_REGISTERS ? 1 : 2;
using QPipeline = PerThreadPipeline<QUERY_STAGES>;
using KvPipeline = PerThreadPipeline<STAGES>;  // its stages alternate between keys and values

struct SharedStorage {
  Tile<TILE_M> queries[QUERY_STAGES];
  Tile<TILE_N> stages[STAGES];
  RowMask masks[STAGES][TILE_M];                   // of a stage's keys
  RowMask suffix_masks[SUFFIX_MASKS];              // see `masks.cuh`
  OutputOffsets outputs[2][QUERY_STAGES][TILE_M];  // by phase too, as they outlast their stage
  int steps[QUERY_STAGES];  // key tiles of the work tile; 0 after the last one
  MaskStorage key_mask;
  Bias bias;
  u32 next_tile;
  QPipeline q_pipeline;
  KvPipeline kv_pipeline;
};

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
