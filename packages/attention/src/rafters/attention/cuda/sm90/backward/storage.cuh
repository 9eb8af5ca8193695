// A block's shared memory. launch.py counts its bytes.
#pragma once
#include <rafters/pipeline.cuh>

#include "../key_mask.cuh"
#include "bias_gradient.cuh"
#include "statistics.cuh"

// What the dQ pass needs of an own query before its loop.
struct Query {
  float lse, grad_lse;
  int statistics;  // its index there; negative for a row that holds no query
};

// What each producer warp says of a halo tile, in a byte of `flags`.
constexpr u32 MEETS_SOME = 1, HIDES_SOME = 2;  // of its 32 rows
constexpr u32 HAS_UNFOLDED_LSE = 4;            // among its 32 columns

using OwnPipeline = PerThreadPipeline<1>;
using HaloPipeline = PerThreadPipeline<STAGES>;

struct SharedStorage {
  Tile<TILE_M> own[2];
  union {
    Tile<TILE_N> halo[2];
    Tile<TILE_M> out;  // the first stage of each work tile in the dQ pass
  } stages[STAGES];
  RowMask masks[STAGES][TILE_M];
  RowMask suffix_masks[SUFFIX_MASKS];  // see `masks.cuh`
  HaloStatistics statistics[OWNS_KEYS ? STAGES : 1];
  // Where a row's gradients go, or -1 if it holds no token. By phase, as they outlast their tile.
  i64 offsets[2][GRADIENTS][TILE_M];
  Query queries[OWNS_KEYS ? 1 : TILE_M];
  BiasGradient bias_gradient;
  Bias bias;
  MaskStorage key_mask;
  bool own_is_shown[2][MASKED && OWNS_KEYS ? TILE_M : 1];  // by phase too
  u32 flags[STAGES];
  int steps;  // halo tiles of the work tile; 0 after the last one
  u32 next_tile;
  OwnPipeline own_pipeline;
  HaloPipeline halo_pipeline;
};

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
