// How a consumer warp of wgmma.cu writes its 16 rows of a tile.
#pragma once
#include "sums.cuh"
#include "verdict.cuh"

namespace matmul {

constexpr int WARP_ROWS = 16;
constexpr int SLOT_BYTES = WARP_ROWS * BOX_ROW_BYTES;
constexpr int BOX_COLUMNS = BOX_ROW_BYTES / sizeof(Result), BOXES = COLUMNS / BOX_COLUMNS;

struct Corner {
  u32 matrix, row, column;
};

__device__ inline u32 row_of(Corner corner, int i) {
  return corner.row + lane_index() / 4 + i / 2 % 2 * 8;
}

__device__ inline u32 column_of(Corner corner, int i) {
  return corner.column + lane_index() % 4 * 2 + i / 4 * 8 + i % 2;
}

// Undoes the scales of split operands, if the lines alone show that the warp's sums are sure.
__device__ inline bool unscale_if_sure(Sum& sum, Corner corner, const Product& product,
                                       const LineScale* of_rows, const LineScale* of_columns) {
  const u32 lane = lane_index();
  const LineScale row = of_rows[min(corner.row + lane % WARP_ROWS, u32(product.rows) - 1)];
  bool is_whole = row.loss == 0 && row.root > 0;
  float roots[COLUMNS / WARP], widest = 0;
#pragma unroll
  for (int i = 0; i < COLUMNS / WARP; ++i) {
    const u32 own = min(corner.column + i * WARP + lane, u32(product.columns) - 1);
    const LineScale column = of_columns[own];
    is_whole &= column.loss == 0 && column.root > 0;
    roots[i] = column.root, widest = fmaxf(widest, opening(column));
  }
  if (!__all_sync(ALL_LANES, is_whole & !(opening(row) * warp_max(widest) > 1))) return false;

  const float rows[] = {__shfl_sync(ALL_LANES, row.root, row_of({}, 0)),
                        __shfl_sync(ALL_LANES, row.root, row_of({}, 2))};
#pragma unroll
  for (int i = 0; i < Sum::SIZE; i += i % 2 ? 3 : 1) {
    const float column = __shfl_sync(ALL_LANES, roots[i / 16], column_of({}, i % 16));
#pragma unroll
    for (int below = 0; below < 2; ++below) {
      const float root = rows[below] * column;
      sum[i + 2 * below] = sum[i + 2 * below] * root * root;
    }
  }
  return true;
}

// The same for any lines, element by element. Returns the work of repairing the warp's NaNs.
__device__ inline u32 unscale(Sum& sum, Corner corner, const Product& product,
                              const LineScale* of_rows, const LineScale* of_columns) {
  const u32 last_row = product.rows - 1, last_column = product.columns - 1;
  const LineScale rows[] = {of_rows[min(row_of(corner, 0), last_row)],
                            of_rows[min(row_of(corner, 2), last_row)]};
  u32 work = 0;
#pragma unroll
  for (int first = 0; first < Sum::SIZE; first += 16) {  // half a tile of the repair's
    u32 nans = 0;
#pragma unroll
    for (int i = first; i < first + 16; ++i) {
      const u32 column = column_of(corner, i);
      sum[i] = unscaled(sum[i], rows[i / 2 % 2], of_columns[min(column, last_column)]);
      nans += isnan(sum[i]) & (column <= last_column) & (row_of(corner, i) <= last_row);
    }
    work += min(__reduce_add_sync(ALL_LANES, nans), TILE_WORK / 2u);
  }
  return work;
}

// Lays the values from `first` on into a box of 16 rows.
template <class T>
__device__ void fill_slot(u32 slot, Sum& sum, int first) {
  const u32 lane = lane_index();
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if constexpr (sizeof(T) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int i = first + 8 * j + 2 * m;
        pairs[m] = Pack<T, 2>::from({sum[i], sum[i + 1]}).words[0];
      }
      store_matrices(slot + swizzled(lane % 16, 2 * j + lane / 16), pairs);
    } else {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const int i = first + 4 * j + 2 * m;
        const u64 pair = u64(__float_as_uint(sum[i + 1])) << 32 | __float_as_uint(sum[i]);
        store_shared(slot + swizzled(lane / 4 + 8 * m, 2 * j + lane / 2 % 2) + lane % 2 * 8, pair);
      }
    }
  }
}

// Through the warp's SLOTS boxes in shared memory, which drain while it starts the next tile.
__device__ inline void store_boxes(Sum& sum, Corner corner, const TensorMap& map, int z,
                                   u32 slots) {
  static_assert(BOXES % SLOTS == 0, "each tile starts at the first slot");
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    const u32 slot = slots + box % SLOTS * SLOT_BYTES;
    if (lane_index() == 0) await_stored_boxes<SLOTS - 1>();
    __syncwarp();
    fill_slot<Result>(slot, sum, box * BOX_COLUMNS / 2);
    publish_shared();
    __syncwarp();
    if (lane_index() == 0) store_box(map, corner.column + box * BOX_COLUMNS, corner.row, z, slot);
  }
}

// For a result of any strides and alignment. Through a box, so that the lanes go along a row.
__device__ inline void store_elements(Sum& sum, Corner corner, const Product& product,
                                      Result* matrix, u32 slot) {
  const char* filled = static_cast<char*>(__cvta_shared_to_generic(slot));
  const int rows = int(product.rows) - int(corner.row);
  matrix += corner.row * product.out.line;
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    __syncwarp();
    fill_slot<Result>(slot, sum, box * BOX_COLUMNS / 2);
    __syncwarp();
#pragma unroll 1
    for (u32 i = lane_index(); i < BOX_COLUMNS; i += WARP) {
      const u32 column = corner.column + box * BOX_COLUMNS + i, byte = i * sizeof(Result);
      if (column >= u32(product.columns)) break;
      Result* target = matrix + column * product.out.step;
#pragma unroll
      for (int row = 0; row < WARP_ROWS; ++row, target += product.out.line) {
        const char* source = filled + swizzled(row, byte / 16) + byte % 16;
        const Result value = *reinterpret_cast<const Result*>(source);
        if (row < rows) *target = value;
      }
    }
  }
}

}  // namespace matmul
