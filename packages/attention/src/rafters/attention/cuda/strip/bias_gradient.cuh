// The gradient of the relative position bias, summed in a fixed order: in each lane's registers,
// then in a table for each warp, then over a block's warps, and last over a head's blocks.
#pragma once
#include "panel.cuh"

// A lane's sums of dS, by bias entry. Its second own token lies one n-tile further on than its
// first, so both add to the same entries, one n-tile apart.
struct BiasSums {
  static constexpr int NOWHERE = 1 << 30;

  float values[Box::N_TILES + 1][2] = {};
  int entry = NOWHERE;  // as `Panel::entry`

  // Of two warps that split the head dim, only the first has a table.
  __device__ static int tables() { return warp_count() / D_SPLITS; }

  __device__ static float* table(const Arguments& arguments, int warp) {
    return reinterpret_cast<float*>(shared_memory + arguments.drpb_start) + warp * Bias::ENTRIES;
  }

  // By the whole block, before a barrier.
  __device__ static void clear_tables(const Arguments& arguments) {
    for (int i = threadIdx.x; i < tables() * Bias::ENTRIES; i += blockDim.x) {
      table(arguments, 0)[i] = 0;
    }
  }

  // Flushes the sums if the coming ones belong to other entries. All lanes' entries move together.
  __device__ void move_to(int new_entry, const Arguments& arguments) {
    if (__any_sync(FULL_MASK, entry != new_entry && entry != NOWHERE)) flush(arguments);
    entry = new_entry;
  }

  __device__ void add(int n_tile, const float (&gradients)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[n_tile + 1 - i / 2][i % 2] += gradients[i];
  }

  // Adds the sums to the warp's table. Between two barriers, no nonzero sums may share an entry. So
  // a turn is for the quads of one column of the tile. Those are two n-tiles apart, and take every
  // ROW_PAIRS-th pair of n-tiles at a time.
  __device__ void flush(const Arguments& arguments) {
    constexpr int ROW_PAIRS = IS_SEQUENCE ? 1 : TILE[ROWS] / 2, TURNS = 8 / ROW_PAIRS;
    constexpr int COUNT = 2 * (Box::N_TILES + 1);
    if (warp_index() % D_SPLITS) return;
    const auto entry_of = [&](int i) {
      return entry + (i / 2 - 1) * PanelBias::N_TILE_STEP + i % 2 * 4;
    };
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (u32(entry_of(i)) >= Bias::ENTRIES) values[i / 2][i % 2] = 0;
    }
    float* sums = table(arguments, warp_index() / D_SPLITS);
#pragma unroll 1
    for (int turn = 0; turn < TURNS; ++turn) {
      const bool is_mine = quad_index() % TURNS == turn;
#pragma unroll
      for (int first = 0; first < ROW_PAIRS; ++first) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          const float value = values[i / 2][i % 2];
          if (i / 4 % ROW_PAIRS == first && is_mine && value != 0) sums[entry_of(i)] += value;
        }
        __syncwarp();
      }
    }
#pragma unroll
    for (auto& columns : values) columns[0] = columns[1] = 0;
  }

  // By the whole block, after each warp's last flush.
  __device__ static void write_part(const Tensors& tensors, const Arguments& arguments) {
    __syncthreads();
    float* part = reinterpret_cast<float*>(tensors.drpb_parts) + u64(blockIdx.x) * Bias::ENTRIES;
    for (int i = threadIdx.x; i < Bias::ENTRIES; i += blockDim.x) {
      float sum = 0;
      for (int warp = 0; warp < tables(); ++warp) sum += table(arguments, warp)[i];
      // A volume's axes may be in another order here than in the result.
      const int* axes = arguments.drpb_axes;
      part[RANK < 3 ? i
                    : i / Bias::PLANE * axes[ROWS] + i / Bias::WIDTH % Bias::HEIGHT * axes[MIDDLE] +
                          i % Bias::WIDTH * axes[COLUMNS]] = sum;
    }
  }
};
