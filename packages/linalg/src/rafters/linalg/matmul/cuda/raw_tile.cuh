// A float32 operand's tile in shared memory, as `cp.async` copies it: ROWS rows by TILE_K columns.
//
// It keeps the order of global memory. `inner` runs along K, or if MN_MAJOR along the rows. The
// swizzle avoids bank conflicts both for a thread per row, and for `wgmma`'s fragments of A, read
// 2 or 4 columns at a time.
#pragma once
#include <rafters/ptx/tma.cuh>

#include "gemm.cuh"

constexpr int TILE_K = 32, STEP_K = 16, STEPS = TILE_K / STEP_K;

template <int ROWS, bool MN_MAJOR>
struct RawTile {
  static constexpr bool IS_MN_MAJOR = MN_MAJOR;
  static constexpr int INNER = MN_MAJOR ? (ROWS + WARP - 1) / WARP * WARP : TILE_K;
  static constexpr int OUTER = MN_MAJOR ? TILE_K : ROWS, PITCH = INNER * sizeof(float);
  static constexpr int BYTES = OUTER * PITCH;

  u32 address;  // of one element

  __device__ static RawTile at(u32 start, u32 outer, u32 inner) {
    return {start + outer * PITCH + (inner * u32(sizeof(float)) ^ swizzle(outer))};
  }

  __device__ static RawTile at_element(u32 start, u32 row, u32 k) {
    return MN_MAJOR ? at(start, k, row) : at(start, row, k);
  }

  __device__ u32 moved(int outer, int inner) const {
    return (address ^ (inner * u32(sizeof(float)) ^ swizzle(outer))) + outer * PITCH;
  }

 private:
  __device__ static u32 swizzle(u32 outer) {
    if (MN_MAJOR) return outer / 4 % 2 * 32 + (outer / 2 ^ outer / 8) % 2 * 64;
    return outer % 2 * 64 + outer / 2 % 2 * 32 + outer / 4 % 2 * 16;
  }
};

// The same as TMA copies it. If MN_MAJOR, each 32 rows are a box of their own. Fragments of A have
// no bank conflicts with EVEN_ROWS_FIRST.
template <bool MN_MAJOR>
struct TmaTile {
  static constexpr bool IS_MN_MAJOR = MN_MAJOR;
  static constexpr int BOX_ROWS = SWIZZLE_BYTES / sizeof(float), BOX_BYTES = TILE_K * SWIZZLE_BYTES;

  u32 address;  // of one element

  __device__ static TmaTile at_element(u32 start, u32 row, u32 k) {
    const u32 outer = MN_MAJOR ? k : row, inner = MN_MAJOR ? row % BOX_ROWS : k;
    return {start + MN_MAJOR * (row / BOX_ROWS) * BOX_BYTES + swizzled(outer, inner / 4) +
            inner % 4 * 4};
  }

  __device__ u32 moved(int outer, int inner) const {
    return (address ^ (inner * u32(sizeof(float)) ^ outer % 8 * 16)) + outer * SWIZZLE_BYTES;
  }
};

// Reads N columns. The offsets are constants that share no bit with the element's coordinates.
template <int N, class Tile>
__device__ Pack<float, N> read_columns(Tile element, int row, int k) {
  const auto pointer = [&](int outer, int inner) {
    return __cvta_shared_to_generic(element.moved(outer, inner));
  };
  Pack<float, N> pack;
  if constexpr (Tile::IS_MN_MAJOR) {
#pragma unroll
    for (int j = 0; j < N; ++j) pack.words[j] = *static_cast<const u32*>(pointer(k + j, row));
  } else {
    pack = *static_cast<const Pack<float, N>*>(pointer(row, k));
  }
  return pack;
}

// A warpgroup's copies of successive tiles along K, in packs of 4 elements or of 1. What lies
// beyond the operand reads as zero.
template <int ROWS, bool MN_MAJOR, int PACK>
class TileCopier {
  using Tile = RawTile<ROWS, MN_MAJOR>;
  static constexpr int LANES = (Tile::INNER == 96 ? 128 : Tile::INNER) / PACK;
  static constexpr int STEP = WARPGROUP / LANES;

 public:
  __device__ TileCopier(const float* matrix, const Strides& strides, u32 first_row, u32 rows)
      : source(matrix + (first_row + row()) * strides.row + k() * strides.column),
        own_rows(int(min(rows - first_row, u32(ROWS))) - row()) {}

  __device__ void copy_next(u32 target, const Strides& strides, int k_left) {
    const int own_k = k_left - k();
    const int count = (MN_MAJOR ? own_rows : own_k) > 0 ? (MN_MAJOR ? own_k : own_rows) : 0;
    const i64 step = STEP * (MN_MAJOR ? strides.column : strides.row);
    const Tile first = Tile::at(target, outer(), inner());
    const auto copy_all = [&](int count) {
      const float* pack = source;
#pragma unroll
      for (int i = 0; i < Tile::OUTER; i += STEP, pack = keep_in_register(pack + step)) {
        cp_async_if<PACK * sizeof(float)>(inner() < Tile::INNER, first.moved(i, 0), pack,
                                          i < count);
      }
    };
    // Inside the operand, no copy needs a comparison.
    __all_sync(FULL_MASK, count > Tile::OUTER - STEP) ? copy_all(Tile::OUTER) : copy_all(count);
    source += TILE_K * strides.column;
  }

 private:
  const float* source;
  int own_rows;  // that are left from this thread's first on

  __device__ static int inner() { return threadIdx.x % LANES * PACK; }
  __device__ static int outer() { return threadIdx.x % WARPGROUP / LANES; }
  __device__ static int row() { return MN_MAJOR ? inner() : outer(); }
  __device__ static int k() { return MN_MAJOR ? outer() : inner(); }
};
