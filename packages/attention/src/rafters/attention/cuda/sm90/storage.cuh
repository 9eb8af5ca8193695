// A block's shared memory. launch.py counts its bytes.
#pragma once
#include "arguments.cuh"

// A tile is one box for each 64 channels, with a row for each token.
constexpr int BOXES = D * sizeof(T) / SWIZZLE_BYTES;
constexpr int QUERY_BOX_BYTES = TILE_M * SWIZZLE_BYTES, KEY_BOX_BYTES = TILE_N * SWIZZLE_BYTES;

// A quad of consumer lanes shares a row of scores. Each lane has a bit for each of its scores.
using Bits = conditional_t<(TILE_N <= 128), u32, u64>;
constexpr Bits ALL_BITS = ~Bits(0) >> (8 * sizeof(Bits) - TILE_N / 4);

struct alignas(16) KeyMask {
  Bits lanes[4];
};

// Where a query's results go, in elements. `out` is negative for a row that holds no query.
struct alignas(16) OutputOffsets {
  i64 out, lse;
};

constexpr int QUERY_STAGES = Q_IN_REGISTERS ? 1 : 2;
using QPipeline = PerThreadPipeline<QUERY_STAGES>;
using KvPipeline = PerThreadPipeline<STAGES>;  // its stages alternate between keys and values

struct SharedStorage {
  char queries[QUERY_STAGES][BOXES][QUERY_BOX_BYTES];
  char stages[STAGES][BOXES][KEY_BOX_BYTES];
  KeyMask masks[STAGES][TILE_M];                   // of a stage's keys
  KeyMask suffix_masks[SUFFIX_MASKS];              // see `masks.cuh`
  OutputOffsets outputs[2][QUERY_STAGES][TILE_M];  // by phase too, as they outlast their stage
  int steps[QUERY_STAGES];  // key tiles of the work tile; 0 after the last one
  u32 next_tile;
  QPipeline q_pipeline;
  KvPipeline kv_pipeline;
};

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
