// A consumer warp's 16 rows of a tile in `wgmma`'s accumulator: what the tensor-core kernels share.
#pragma once
#include <rafters/ptx/wgmma.cuh>

#include "repair_info.cuh"

constexpr int WARP_ROWS = 16;

using Acc = Accumulator<TILE_N>;

struct TileCoord {
  u32 matrix, row, column;
};

// Where A is in registers, a kernel may give each half of a warp every other row: EVEN_ROWS_FIRST.
__device__ inline u32 row_of(TileCoord coord, int i) {
  const u32 lane = lane_index();
  return coord.row + (EVEN_ROWS_FIRST ? lane / 4 % 4 * 2 + lane / 16 : lane / 4) + i / 2 % 2 * 8;
}

__device__ inline u32 column_of(TileCoord coord, int i) {
  return coord.column + lane_index() % 4 * 2 + i / 4 * 8 + i % 2;
}

// Of the groups of outliers.cuh. They rotate, so that heavy rows at regular intervals still reach
// them all. They do not from one split of K to the next, as those are all the same element.
__device__ inline u32 group_rotation(TileCoord coord, const Gemm& gemm) {
  return gemm.unsplit(coord.matrix) + coord.row / WARP_ROWS * 3 + coord.column / TILE_N;
}

// Kahan's summation moves each sum to a neighbouring register. Going backwards every other time
// moves it back, where the compiler would otherwise copy it.
template <bool YIELDS>
__device__ void kahan_add(Acc& sums, Acc& parts, bool backwards) {
#pragma unroll
  for (int n = 0; n < Acc::SIZE; ++n) {
    const int i = backwards ? Acc::SIZE - 1 - n : n;
    kahan_add(sums[i], parts[i]);
    if (YIELDS && n % 4 == 3 && n + 1 < Acc::SIZE) yield_warp();
  }
}

template <class T>
__device__ void add_bias(Acc& acc, TileCoord coord, const Gemm& gemm, const T* bias) {
  if constexpr (BIAS_AXIS != NO_BIAS) {
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) {
      acc[i] = gemm.biased(acc[i], bias, min(row_of(coord, i), u32(gemm.m) - 1),
                           min(column_of(coord, i), u32(gemm.n) - 1));
    }
  }
}

// Replaces each value by `checked(i)`, which is NaN if it needs repair. Returns the work of that.
template <class Checked>
__device__ u32 mark_for_repair(Acc& acc, TileCoord coord, const Gemm& gemm, Checked checked) {
  u32 work = 0;
// Each iteration covers 16 x 32 elements: half of a tile of repair.cu.
#pragma unroll
  for (int first = 0; first < Acc::SIZE; first += 16) {
    u32 marked = 0;
#pragma unroll
    for (int i = first; i < first + 16 && i < Acc::SIZE; ++i) {
      acc[i] = checked(i);
      marked +=
          isnan(acc[i]) & (column_of(coord, i) < u32(gemm.n)) & (row_of(coord, i) < u32(gemm.m));
    }
    work += min(__reduce_add_sync(FULL_MASK, marked), TILE_WORK / 2u);
  }
  return work;
}
