// A block's shared memory. `plans.py` counts its bytes.
#pragma once
#include "arguments.cuh"

// A tile is one box for each 64 channels, with a row for each token.
constexpr int BOXES = D * sizeof(T) / BOX_ROW_BYTES;
constexpr int QUERY_BOX_BYTES = QUERIES * BOX_ROW_BYTES, KEY_BOX_BYTES = KEYS * BOX_ROW_BYTES;

// Four consumer lanes share a row of scores. Each has a bit for each of its own.
using Bits = Choice<(KEYS <= 128), u32, u64>;
constexpr Bits ALL_BITS = ~Bits(0) >> (8 * sizeof(Bits) - KEYS / 4);

struct alignas(16) KeySet {
  Bits lanes[4];
};

// Where a query's results go, in elements. Negative for a row that holds none of the job's.
struct alignas(16) Target {
  i64 out, lse;
};

constexpr int QUERY_STAGES = config::HOLDS_QUERIES ? 1 : 2;
using QueryRing = WrittenRing<QUERY_STAGES>;
using KeyRing = WrittenRing<config::STAGES>;  // keys and values take turns in it

struct Shared {
  char queries[QUERY_STAGES][BOXES][QUERY_BOX_BYTES];
  char stages[config::STAGES][BOXES][KEY_BOX_BYTES];
  KeySet seen[config::STAGES][QUERIES];      // of a stage's keys
  KeySet from[config::THRESHOLDS];           // see `masks.cuh`
  Target targets[2][QUERY_STAGES][QUERIES];  // by lap, as they outlast their stage
  int steps[QUERY_STAGES];                   // of the job; 0 after the last
  u32 ticket;
  QueryRing query_ring;
  KeyRing key_ring;
};

static_assert(sizeof(Shared) <= config::SHARED_BYTES);
