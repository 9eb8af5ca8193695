// What the consumers of wgmma.cu need to know of a float32 tile's rows and columns. An otherwise
// idle warp loads it ahead, to shared memory.
#pragma once
#include "unscale.cuh"

template <int ROWS>
struct TileScales {
  ColumnScales columns;
  u32 have_low_parts[ROWS / WARP];  // a bit for each row: whether it and the columns do
  bool may_be_dominated;            // whether one term can be a quarter of a sum

  // A whole warp calls this. Returns the lane's weight, as outliers.cuh has it.
  __device__ float load(TileCoord coord, const Bias* bias, char* scratch,
                        const ScratchLayout& layout, const Gemm& gemm) {
    const RowScale* rows = layout.rows.of(scratch, gemm, coord.matrix);
    const u32 lane = lane_index();
    float row_weight = 0, row_crest = 0;
    u32 have_low = 0;
#pragma unroll
    for (u32 i = 0; i < ROWS; i += WARP) {
      const u32 index = coord.row + i + lane;
      const RowScale row = index < u32(gemm.m) ? rows[index] : RowScale{};
      row_weight = fmaxf(row_weight, row.weight), row_crest = fmaxf(row_crest, row.crest());
      const u32 bits = __ballot_sync(FULL_MASK, row.has_low());
      if (lane == i / WARP) have_low = bits;
    }
    const float column_weight =
        columns.load(layout.columns.of(scratch, gemm, coord.matrix), bias, coord.column, gemm);
    row_crest = warp_max(row_crest);
    __syncwarp();
    if (lane < ROWS / WARP) have_low_parts[lane] = columns.has_low ? have_low : 0;
    if (lane == 0) may_be_dominated = 4 * row_crest * columns.crest > u32(gemm.k);
    return group_weight(row_weight, column_weight);
  }

  // As `SplitAccumulators::finish` takes it.
  __device__ u32 low_parts_of(u32 warp) const {
    return have_low_parts[warp / 2] >> warp % 2 * WARP_ROWS + lane_index() / 4;
  }
};
