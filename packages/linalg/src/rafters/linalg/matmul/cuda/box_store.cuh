// Stores a consumer warp's 16 rows of a tile of wgmma.cu, through swizzled boxes in shared memory.
#pragma once
#include "accumulator_tile.cuh"

constexpr int STORE_BYTES = WARP_ROWS * SWIZZLE_BYTES;
constexpr int BOX_COLUMNS = SWIZZLE_BYTES / sizeof(Result), BOXES = TILE_N / BOX_COLUMNS;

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

// Stores through the warp's STAGES boxes in shared memory, which drain during the next tile.
template <int STAGES>
__device__ void store_by_tma(Acc& acc, TileCoord coord, const TensorMap& map, int z, u32 buffers) {
  static_assert(BOXES % STAGES == 0, "each tile starts at the first buffer");
  constexpr int BATCH = SPLIT ? STAGES : 1;  // boxes that share a fence
  const auto buffer = [&](int box) { return buffers + box % STAGES * STORE_BYTES; };
#pragma unroll
  for (int first = 0; first < BOXES; first += BATCH) {
    if (lane_index() == 0) tma_store_wait<STAGES - BATCH>();
    __syncwarp();
#pragma unroll
    for (int box = first; box < first + BATCH; ++box) {
      store_to_smem<Result>(buffer(box), acc, box * BOX_COLUMNS / 2);
    }
    fence_proxy_async();
    __syncwarp();
#pragma unroll
    for (int box = first; box < first + BATCH && lane_index() == 0; ++box) {
      tma_store(map, coord.column + box * BOX_COLUMNS, coord.row, z, buffer(box));
    }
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
      // Left alone, the compiler sinks each load and address into a branch around its store. The
      // rows then wait for each other.
      Pack<Result, 1> values[WARP_ROWS];
#pragma unroll
      for (int row = 0; row < WARP_ROWS; ++row) {
        const char* source = filled + swizzled(row, byte / 16) + byte % 16;
        values[row] = {keep_in_register(u32(*reinterpret_cast<const BitsOf<Result>*>(source)))};
      }
      Result* target = matrix + column * gemm.out.column;
#pragma unroll
      for (int row = 0; row < WARP_ROWS; ++row) {
        if (row < rows) st_global(target, values[row]);
        target = keep_in_register(target + gemm.out.row);
      }
    }
  }
}
