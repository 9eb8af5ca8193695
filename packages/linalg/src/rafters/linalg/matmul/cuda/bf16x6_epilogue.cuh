// The epilogue of bf16x6.cu: a consumer warp notes what repair.cu must know of its 16 rows of a
// tile.
#pragma once
#include "accumulator_tile.cuh"
#include "bf16_parts.cuh"

constexpr int COLUMN_GROUPS = (TILE_N + WARP - 1) / WARP;

// Of a thread's two rows of A, and of every 32nd column.
struct TileSums {
  RowSum rows[2], columns[COLUMN_GROUPS];

  __device__ void read_columns(const RowSum* all) {
#pragma unroll
    for (int i = 0; i < COLUMN_GROUPS; ++i) columns[i] = all[i * WARP + lane_index()];
  }

  // Of the accumulator's value number `i`.
  __device__ RowSum column(int i) const {
    return {__shfl_sync(FULL_MASK, columns[i / 16].signed_sum, column_of({}, i % 16))};
  }
};

// A lane's part of a `RepairInfo`.
class Findings {
 public:
  // Also marks the values that need repair, and leaves the rows' weights in the scratch memory.
  __device__ void add(Acc& acc, const TileSums& sums, TileCoord coord, const Gemm& gemm,
                      const ScratchLayout& layout, char* scratch) {
    const u32 lane = lane_index();
    const float k_size = u32(gemm.k), inverse_k = rcp_approx(k_size);
    const RowSum row = {lane % 2 ? sums.rows[1].signed_sum : sums.rows[0].signed_sum};
    const float row_weight = row.weight(inverse_k);
    if (const u32 i = row_of(coord, lane % 2 * 2); !coord.column && lane % 4 < 2 && i < gemm.m) {
      layout.rows.of(scratch, gemm, coord.matrix)[i] = {.weight = row_weight};
    }
    float column_weight = 0;
    bool has_tiny = row.has_tiny();
#pragma unroll
    for (const RowSum column : sums.columns) {
      column_weight = fmaxf(column_weight, column.weight(inverse_k)), has_tiny |= column.has_tiny();
    }
    if (!coord.row) {
      RowScale* scales = layout.columns.of(scratch, gemm, coord.matrix) + coord.column;
#pragma unroll
      for (int i = 0; i < COLUMN_GROUPS; ++i) {
        if (const u32 own = i * WARP + lane; own < TILE_N && coord.column + own < gemm.n) {
          scales[own] = {.weight = sums.columns[i].weight(inverse_k)};
        }
      }
    }

    float maxima[4] = {};  // in four chains, for the latency
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) maxima[i % 4] = max_or_nan(maxima[i % 4], fabsf(acc[i]));
    float amax = max_or_nan(max_or_nan(maxima[0], maxima[1]), max_or_nan(maxima[2], maxima[3]));
    if (__any_sync(FULL_MASK, has_tiny | !(amax <= FLOAT_MAX))) {
      amax = 0;
      work += mark_for_repair(acc, coord, gemm, [&](int i) {
        const bool is_finite = fabsf(acc[i]) <= FLOAT_MAX;
        amax = fmaxf(amax, is_finite ? fabsf(acc[i]) : 0);
        const bool is_safe =
            !may_have_underflowed(acc[i], sums.rows[i / 2 % 2], sums.column(i), k_size);
        return is_safe & is_finite ? acc[i] : not_a_number();
      });
    }
    peak = fmaxf(peak, sqrt_approx(amax));

    const float weight =
        fmaxf(group_weight(lane % 4 < 2 ? row_weight : 0, column_weight), sqrt_approx(amax));
    max_weight =
        fmaxf(max_weight, __shfl_sync(FULL_MASK, weight, lane + group_rotation(coord, gemm)));
  }

  __device__ void merge_into(RepairInfo& info) const {
    atomicMax(info.group_weights + lane_index(), __float_as_uint(max_weight));
    const u32 warp_peak = warp_max(__float_as_uint(peak));
    if (lane_index() == 0) atomicMax(&info.peak, warp_peak), atomicAdd(&info.work, work);
  }

 private:
  float max_weight = 0, peak = 0;
  u32 work = 0;
};
