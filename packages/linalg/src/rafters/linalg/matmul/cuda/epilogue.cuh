// The epilogue of wgmma.cu: a consumer warp unscales its 16 rows of a tile, and stores them.
#pragma once
#include "accumulate.cuh"
#include "repair_info.cuh"

constexpr int STORE_BYTES = WARP_ROWS * SWIZZLE_BYTES;
constexpr int BOX_COLUMNS = SWIZZLE_BYTES / sizeof(Result), BOXES = TILE_N / BOX_COLUMNS;

// The fast path: undoes the scales, if the rows' statistics show that no element needs repair.
__device__ inline bool unscale_if_safe(Acc& acc, TileCoord coord, const Gemm& gemm,
                                       const RowScale* of_rows, const RowScale* of_columns) {
  const u32 lane = lane_index();
  const RowScale row = of_rows[min(coord.row + lane % WARP_ROWS, u32(gemm.m) - 1)];
  bool is_exact = row.underflow == 0 && row.root > 0;
  float roots[TILE_N / WARP], max_risk = 0;
#pragma unroll
  for (int i = 0; i < TILE_N / WARP; ++i) {
    const u32 own = min(coord.column + i * WARP + lane, u32(gemm.n) - 1);
    const RowScale column = of_columns[own];
    is_exact &= column.underflow == 0 && column.root > 0;
    roots[i] = column.root, max_risk = fmaxf(max_risk, risk(column));
  }
  if (!__all_sync(FULL_MASK, is_exact & !(risk(row) * warp_max(max_risk) > 1))) return false;

  const float rows[] = {__shfl_sync(FULL_MASK, row.root, row_of({}, 0)),
                        __shfl_sync(FULL_MASK, row.root, row_of({}, 2))};
#pragma unroll
  for (int i = 0; i < Acc::SIZE; i += i % 2 ? 3 : 1) {
    const float column = __shfl_sync(FULL_MASK, roots[i / 16], column_of({}, i % 16));
#pragma unroll
    for (int below = 0; below < 2; ++below) {
      const float root = rows[below] * column;
      acc[i + 2 * below] = acc[i + 2 * below] * root * root;
    }
  }
  return true;
}

// The general path, which checks each element. Returns the work of repairing the warp's NaNs.
__device__ inline u32 unscale(Acc& acc, TileCoord coord, const Gemm& gemm, const RowScale* of_rows,
                              const RowScale* of_columns) {
  const u32 last_row = gemm.m - 1, last_column = gemm.n - 1;
  const RowScale rows[] = {of_rows[min(row_of(coord, 0), last_row)],
                           of_rows[min(row_of(coord, 2), last_row)]};
  return mark_for_repair(acc, coord, gemm, [&](int i) {
    return unscaled(acc[i], rows[i / 2 % 2], of_columns[min(column_of(coord, i), last_column)]);
  });
}

// Writes the values from `first` on to a swizzled box of 16 rows.
template <class T>
__device__ void store_to_smem(u32 buffer, Acc& acc, int first) {
  const u32 lane = lane_index();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if constexpr (sizeof(T) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int i = first + 8 * j + 2 * m;
        pairs[m] = Pack<T, 2>::from({acc[i], acc[i + 1]}).words[0];
      }
      stmatrix(buffer + swizzled(lane % 16, 2 * j + lane / 16), pairs);
    } else {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const int i = first + 4 * j + 2 * m;
        const u64 pair = u64(__float_as_uint(acc[i + 1])) << 32 | __float_as_uint(acc[i]);
        st_shared(buffer + swizzled(lane / 4 + 8 * m, 2 * j + lane / 2 % 2) + lane % 2 * 8, pair);
      }
    }
  }
}

// Stores through the warp's STORE_STAGES boxes in shared memory, which drain during the next tile.
__device__ inline void store_by_tma(Acc& acc, TileCoord coord, const TensorMap& map, int z,
                                    u32 buffers) {
  static_assert(BOXES % STORE_STAGES == 0, "each tile starts at the first buffer");
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    const u32 buffer = buffers + box % STORE_STAGES * STORE_BYTES;
    if (lane_index() == 0) tma_store_wait<STORE_STAGES - 1>();
    __syncwarp();
    store_to_smem<Result>(buffer, acc, box * BOX_COLUMNS / 2);
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == 0) tma_store(map, coord.column + box * BOX_COLUMNS, coord.row, z, buffer);
  }
}

// For a result that TMA cannot write. It passes through a box, so that the stores are coalesced.
__device__ inline void store_strided(Acc& acc, TileCoord coord, const Gemm& gemm, Result* matrix,
                                     u32 buffer) {
  const char* filled = static_cast<char*>(__cvta_shared_to_generic(buffer));
  const int rows = int(gemm.m) - int(coord.row);
  matrix += coord.row * gemm.out.row;
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    __syncwarp();
    store_to_smem<Result>(buffer, acc, box * BOX_COLUMNS / 2);
    __syncwarp();
#pragma unroll 1
    for (u32 i = lane_index(); i < BOX_COLUMNS; i += WARP) {
      const u32 column = coord.column + box * BOX_COLUMNS + i, byte = i * sizeof(Result);
      if (column >= u32(gemm.n)) break;
      Result* target = matrix + column * gemm.out.column;
#pragma unroll
      for (int row = 0; row < WARP_ROWS; ++row, target += gemm.out.row) {
        const char* source = filled + swizzled(row, byte / 16) + byte % 16;
        const Result value = *reinterpret_cast<const Result*>(source);
        if (row < rows) *target = value;
      }
    }
  }
}
