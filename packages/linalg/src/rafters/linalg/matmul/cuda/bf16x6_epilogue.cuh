// The epilogue of bf16x6.cu: a consumer warp notes what repair.cu must know of its 16 rows of a
// tile, and stores them.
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

    // The groups rotate, so that heavy rows at regular intervals still reach them all. They do not
    // from one split of K to the next, as those are all the same element.
    const u32 rotation =
        gemm.unsplit(coord.matrix) + coord.row / WARP_ROWS * 3 + coord.column / TILE_N;
    const float weight =
        fmaxf(group_weight(lane % 4 < 2 ? row_weight : 0, column_weight), sqrt_approx(amax));
    max_weight = fmaxf(max_weight, __shfl_sync(FULL_MASK, weight, lane + rotation));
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

// Each row lies here with the alignment that it has in global memory. The padding leaves room for
// that, and spreads the rows over the banks.
using StoreBuffer = Pack<float, 4>[BULK_STORE ? WARP_ROWS : 1][BULK_STORE ? TILE_N / 4 + 2 : 1];

// A bulk copy writes each row's aligned packs, during the next tile. Lanes write the rest.
__device__ inline void store_in_bulk(Acc& acc, const Gemm& gemm, float* out, int rows, int columns,
                                     StoreBuffer& buffer) {
  const auto target_of = [&](u32 row) { return out + row * gemm.out.row; };
  const auto shift_of = [&](u32 row) { return OUT_PACKED ? 0 : u32(u64(target_of(row))) / 4 % 4; };
  const auto source_of = [&](u32 row) {
    return reinterpret_cast<float*>(buffer[row]) + shift_of(row);
  };
  tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Acc::SIZE; i += 2) {
    float* pair = source_of(row_of({}, i)) + column_of({}, i);
    if constexpr (OUT_PACKED) {
      *reinterpret_cast<float2*>(pair) = {acc[i], acc[i + 1]};
    } else {
      pair[0] = acc[i], pair[1] = acc[i + 1];
    }
  }
  fence_proxy_async();
  __syncwarp();

  const int row = lane_index() % WARP_ROWS;
  if (row >= rows) return;
  const int head = min(-shift_of(row) % 4, columns), tail = head + (columns - head) / 4 * 4;
  const bool takes_head = lane_index() < WARP_ROWS;
  if (takes_head && tail > head) {
    bulk_store(target_of(row) + head, shared_address(source_of(row) + head), (tail - head) * 4);
  }
#pragma unroll 1
  for (int i = takes_head ? 0 : tail; i < (takes_head ? head : columns); ++i) {
    target_of(row)[i] = source_of(row)[i];
  }
}

// With OUT_PACKED, a row has room for an even number of columns.
__device__ inline void store_directly(Acc& acc, const Gemm& gemm, float* out, int rows,
                                      int columns) {
  const i64 step = OUT_PACKED ? 1 : gemm.out.column;
  out += row_of({}, 0) * gemm.out.row + column_of({}, 0) * step;
  rows -= row_of({}, 0), columns -= column_of({}, 0);
#pragma unroll
  for (int i = 0; i < Acc::SIZE; i += OUT_PACKED ? 2 : 1) {
    const int row = i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
    float* target = out + row * gemm.out.row + column * step;
    if constexpr (OUT_PACKED) {
      st_global_if(row < rows & column < columns, target,
                   Pack<float, 2>::from({acc[i], acc[i + 1]}));
    } else {
      st_global_if(row < rows & column < columns, target, Pack<float, 1>::from({acc[i]}));
    }
  }
}

__device__ inline void store_tile(Acc& acc, TileCoord coord, const Gemm& gemm, const float* bias,
                                  float* out, StoreBuffer& buffer) {
  add_bias(acc, coord, gemm, bias);
  out += gemm.offset(coord.matrix, gemm.out) + coord.row * gemm.out.row;
  out += coord.column * gemm.out.column;
  const int rows = int(gemm.m) - int(coord.row), columns = min(int(gemm.n - coord.column), TILE_N);
  if constexpr (BULK_STORE) {
    store_in_bulk(acc, gemm, out, rows, columns, buffer);
  } else {
    store_directly(acc, gemm, out, rows, columns);
  }
}
