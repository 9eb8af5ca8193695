// Stores a consumer warp's 16 rows of a float32 tile, at any alignment. If PACKED, the rows of the
// result are aligned, and have room for an even number of columns.
#pragma once
#include "accumulator_tile.cuh"

// Each row lies here with the alignment that it has in global memory. The padding leaves room for
// that, and spreads the rows over the banks.
using StoreBuffer = Pack<float, 4>[WARP_ROWS][TILE_N / 4 + (EVEN_ROWS_FIRST ? 1 : 2)];

// A bulk copy writes each row's aligned packs, during the next tile. Lanes write the rest.
template <bool PACKED>
__device__ void store_in_bulk(Acc& acc, const Gemm& gemm, float* out, int rows, int columns,
                              StoreBuffer& buffer) {
  const auto target_of = [&](u32 row) { return out + row * gemm.out.row; };
  const auto shift_of = [&](u32 row) { return PACKED ? 0 : u32(u64(target_of(row))) / 4 % 4; };
  const auto source_of = [&](u32 row) {
    return reinterpret_cast<float*>(buffer[row]) + shift_of(row);
  };
  tma_store_wait<0>();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Acc::SIZE; i += 2) {
    float* pair = source_of(row_of({}, i)) + column_of({}, i);
    if constexpr (PACKED) {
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

template <bool PACKED>
__device__ void store_directly(Acc& acc, const Gemm& gemm, float* out, int rows, int columns) {
  const i64 step = PACKED ? 1 : gemm.out.column;
  out += row_of({}, 0) * gemm.out.row + column_of({}, 0) * step;
  rows -= row_of({}, 0), columns -= column_of({}, 0);
#pragma unroll
  for (int i = 0; i < Acc::SIZE; i += PACKED ? 2 : 1) {
    const int row = i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
    float* target = out + row * gemm.out.row + column * step;
    if constexpr (PACKED) {
      st_global_if(row < rows & column < columns, target,
                   Pack<float, 2>::from({acc[i], acc[i + 1]}));
    } else {
      st_global_if(row < rows & column < columns, target, Pack<float, 1>::from({acc[i]}));
    }
  }
}

// If BULK, the rows are contiguous, and `buffer` is a `StoreBuffer`.
template <bool PACKED, bool BULK>
__device__ void store_rows(Acc& acc, TileCoord coord, const Gemm& gemm, float* out, void* buffer) {
  out += gemm.offset(coord.matrix, gemm.out) + coord.row * gemm.out.row;
  out += coord.column * gemm.out.column;
  const int rows = int(gemm.m) - int(coord.row), columns = min(int(gemm.n - coord.column), TILE_N);
  if constexpr (BULK) {
    store_in_bulk<PACKED>(acc, gemm, out, rows, columns, *static_cast<StoreBuffer*>(buffer));
  } else {
    store_directly<PACKED>(acc, gemm, out, rows, columns);
  }
}
