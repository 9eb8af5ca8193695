// The relative position bias. Consumers gather it from global memory, through L1.
//
// Tiles keep their shapes, so a score's offset in the table is a sum of three terms: one for the
// pair of tiles, one for its row and one for its column.
#pragma once
#include <rafters/ptx/wgmma.cuh>

#include "work_tile.cuh"

struct BiasTable {
  int head, axes[3];  // strides in bytes
  u32 last;           // the offset of the last entry
};

// What the producer tells of a pair of tiles.
struct BiasStep {
  int offset;         // of the entry for their first tokens, which may lie outside the table
  bool has_bias;      // as extra keys have none
  int apart[RANK];    // the halo tile's corner less the own tile's
  int missing[RANK];  // the own tile's positions that lie before its first token

  BiasStep() = default;

  __device__ BiasStep(const HaloTile& tile, const WorkTile& work, const BiasTable& table)
      : offset((OWNS_KEYS ? tile.head : work.head) * table.head), has_bias(!tile.is_extra) {
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      apart[a] = tile.corner[a] - work.own_corner(a);
      missing[a] = work.own[a].first - work.own_corner(a);
      offset +=
          (work.geometry.axes[a].size - 1 + (OWNS_KEYS ? -apart[a] : apart[a])) * table.axes[a];
    }
  }
};

// In shared memory.
struct Bias {
  alignas(8) int columns[BIASED ? TILE_N : 1];
  int rows[BIASED ? TILE_M : 1];
  BiasStep steps[BIASED ? STAGES : 1];

  // The whole block calls this, before a barrier.
  __device__ void init(const Geometry& geometry, const BiasTable& table) {
    if (!BIASED) return;
    const bool is_row = threadIdx.x < TILE_M;
    u32 digits = is_row ? threadIdx.x : threadIdx.x - TILE_M;
    int offset = 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = geometry.axes[a];
      offset += pop_digit(digits, is_row ? axis.own : axis.halo) * table.axes[a];
    }
    if (is_row != OWNS_KEYS) offset = -offset;  // a query's
    if (is_row) rows[threadIdx.x] = offset;
    if (!is_row && threadIdx.x < TILE_M + TILE_N) columns[threadIdx.x - TILE_M] = offset;
  }

  // All producer threads call this.
  __device__ void set(u32 stage, const HaloTile& tile, const WorkTile& work,
                      const BiasTable& table) {
    if (BIASED && threadIdx.x == 0) steps[stage] = {tile, work, table};
  }

  // Scales the scores and adds the bias. Pairs outside the window get an arbitrary entry.
  __device__ void make_logits(Accumulator<TILE_N>& scores, float scale, u32 stage, const char* rpb,
                              const BiasTable& table) const {
    const int first[2] = {steps[stage].offset + rows[own_row(0)],
                          steps[stage].offset + rows[own_row(1)]};
    const bool has_bias = !HAS_EXTRA || steps[stage].has_bias;
#pragma unroll
    for (int i = 0; i < scores.SIZE; ++i) {
      const int2 two = reinterpret_cast<const int2*>(columns)[i / 4 * 4 + lane_index() % 4];
      const u32 offset = min(u32(first[i / 2 % 2] + (i % 2 ? two.y : two.x)), table.last);
      const float bias = ld_global<1>(reinterpret_cast<const BiasType*>(rpb + offset))[0];
      scores[i] = fmaf(scores[i], scale, has_bias ? bias : 0);
    }
  }
};
