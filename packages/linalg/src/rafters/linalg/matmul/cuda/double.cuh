// A 32 x 32 tile of a float32 product, accumulated on the float64 tensor cores and rounded once.
//
// A warp reads its operands straight from global memory. Permuting rows, or K in both operands,
// leaves the product the same. So a thread's fragment serves as its `mma` operands with no shuffle.
#pragma once
#include "gemm.cuh"

constexpr int TILE = 32, WARPS = 8, THREADS = WARPS * WARP, FRAGMENT_K = 4, WARP_K = 4 * FRAGMENT_K;
constexpr int VALUES = TILE * TILE / WARP;

struct TileCoord {
  i64 matrix, row, column;

  // Of a thread's values, which are 4 rows of 8 columns.
  __device__ i64 row_of(int i) const { return row + lane_index() / 4 * 4 + i / 8; }
  __device__ i64 column_of(int i) const { return column + lane_index() % 4 * 8 + i % 8; }
};

template <int ROWS = TILE, int COLUMNS = TILE>
__device__ TileCoord tile_coord(u32 tile, const Gemm& gemm) {
  const u32 down = (gemm.m + ROWS - 1) / ROWS;
  const u32 across = (gemm.n + COLUMNS - 1) / COLUMNS, row = tile / across;
  return {row / down, i64(row % down) * ROWS, i64(tile % across) * COLUMNS};
}

// Takes float64 sums. With SPLITS_K they are kept so, in `repaired`, and `out` gets NaN instead.
struct Output {
  float* out;
  const float* bias;
  double* repaired;

  __device__ static i64 offset(const Gemm& gemm, u32 matrix, i64 row, i64 column) {
    return gemm.offset(matrix, gemm.out) + row * gemm.out.row + column * gemm.out.column;
  }

  __device__ void store(const Gemm& gemm, i64 offset, i64 row, i64 column, double sum) const {
    if constexpr (SPLITS_K) repaired[offset] = sum;
    out[offset] = SPLITS_K ? not_a_number() : float(gemm.biased(sum, bias, row, column));
  }
};

__device__ inline bool is_inside(const Gemm& gemm, TileCoord coord, int i) {
  return coord.row_of(i) < gemm.m && coord.column_of(i) < gemm.n;
}

// Stores N of a thread's values, from number `first` on. `mask` has a bit for each of its VALUES.
template <int N>
__device__ void store_values(Output output, const Gemm& gemm, TileCoord coord, int first,
                             const double (&values)[N], u32 mask = ~0u) {
#pragma unroll
  for (int n = 0; n < N; n += 4) {
    const int i = first + n;
    const i64 row = coord.row_of(i), column = coord.column_of(i);
    const i64 offset = Output::offset(gemm, coord.matrix, row, column);
    if (OUT_PACKED && !SPLITS_K && (~mask >> i & 15) == 0 && is_inside(gemm, coord, i + 3)) {
      const auto x = [&](int j) {
        return float(gemm.biased(values[n + j], output.bias, row, column + j));
      };
      st_global(output.out + offset, Pack<float, 4>::from({x(0), x(1), x(2), x(3)}));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (mask >> i + j & 1 && is_inside(gemm, coord, i + j)) {
          output.store(gemm, offset + j * gemm.out.column, row, column + j, values[n + j]);
        }
      }
    }
  }
}

// `rows` holds two rows of A at some k, `next` those at k + 1, and `column` a column of B at both.
__device__ inline void mma_fp64(double* d, double2 rows, double2 next, double2 column) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[4]), "+d"(d[8]), "+d"(d[12])
      : "d"(rows.x), "d"(rows.y), "d"(next.x), "d"(next.y), "d"(column.x), "d"(column.y));
}

__device__ inline void mma_fragments(double (&sums)[VALUES], const Fragment<FRAGMENT_K>& a,
                                     const Fragment<FRAGMENT_K>& b) {
  const auto &x = a.values, &y = b.values;
#pragma unroll
  for (int k = 0; k < FRAGMENT_K; k += 2) {
#pragma unroll
    for (int i = 0; i < FRAGMENT_MN; i += 2) {
#pragma unroll
      for (int j = 0; j < FRAGMENT_MN; ++j) {
        mma_fp64(sums + 8 * i + j, {x[i][k], x[i + 1][k]}, {x[i][k + 1], x[i + 1][k + 1]},
                 {y[j][k], y[j][k + 1]});
      }
    }
  }
}

// Accumulates every SHARING-th block of WARP_K columns from block `share`, loading one ahead.
template <int SHARING>
__device__ void accumulate_tile(double (&sums)[VALUES], const float* a, const float* b,
                                const Gemm& gemm, TileCoord coord, int share) {
  constexpr int STRIDE = SHARING * WARP_K;
  const int mn = lane_index() / 4 * FRAGMENT_MN;
  const int first = share * WARP_K + lane_index() % 4 * FRAGMENT_K;
  const i64 row = coord.row + mn, column = coord.column + mn;
  const auto start = [&](const Strides& strides, i64 mn) {
    const i64 matrix = gemm.offset(u32(coord.matrix), strides);
    return matrix + mn * strides.row + first * strides.column;
  };
  a += start(gemm.a, row), b += start(gemm.b, column);

  Fragment<FRAGMENT_K> next_a, next_b;
  const auto fetch = [&](i64 k_left) {
    next_a.template read<A_LAYOUT>(a, gemm.a, gemm.m - row, k_left - first);
    next_b.template read<B_LAYOUT>(b, gemm.b, gemm.n - column, k_left - first);
    a += STRIDE * gemm.a.column, b += STRIDE * gemm.b.column;
  };
  const i64 k_size = gemm.k_of(coord.matrix);
  fetch(k_size);
#pragma unroll 1
  for (i64 left = k_size; left > share * WARP_K; left -= STRIDE) {
    const Fragment<FRAGMENT_K> this_a = next_a, this_b = next_b;
    if (left - STRIDE > share * WARP_K) fetch(left - STRIDE);
    mma_fragments(sums, this_a, this_b);
  }
}

// The whole block calls this. SHARING neighbouring warps add up their parts of one tile. Each gets
// VALUES / SHARING of the results, from number `share * VALUES / SHARING` on.
template <int SHARING>
__device__ void reduce_in_block(double (&results)[VALUES / SHARING], const double (&sums)[VALUES]) {
  extern __shared__ double exchange[][VALUES][WARP];
  const int share = warp_index() % SHARING, lane = lane_index();
  if constexpr (SHARING > 1) {
#pragma unroll
    for (int i = 0; i < VALUES; ++i) exchange[warp_index()][i][lane] = sums[i];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < VALUES / SHARING; ++i) {
    double sum = SHARING > 1 ? 0 : sums[i];
#pragma unroll
    for (int other = 0; SHARING > 1 && other < SHARING; ++other) {
      sum += exchange[warp_index() - share + other][share * (VALUES / SHARING) + i][lane];
    }
    results[i] = sum;
  }
}
