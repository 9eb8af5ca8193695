// A tile of a float32 product, summed in float64 on Hopper's tensor cores and rounded once.
//
// A warp multiplies 32 lines by 32, straight from global memory. Any order of the lines and of the
// depth gives the same product, so a thread's patch serves as its operands with no shuffle.
#pragma once
#include "matrices.cuh"

namespace matmul {

constexpr int TILE = 32, WARPS = 8, LENGTH = 4, WARP_DEPTH = 4 * LENGTH;
constexpr int VALUES = TILE * TILE / WARP;

struct Corner {
  i64 matrix, row, column;

  // Of a thread's values, which are 4 rows of 8 columns.
  __device__ i64 row_of(int i) const { return row + lane_index() / 4 * 4 + i / 8; }
  __device__ i64 column_of(int i) const { return column + lane_index() % 4 * 8 + i % 8; }
};

template <int ROWS = TILE, int COLUMNS = TILE>
__device__ Corner corner_of(u32 tile, const Product& product) {
  const u32 down = (product.rows + ROWS - 1) / ROWS;
  const u32 across = (product.columns + COLUMNS - 1) / COLUMNS, row = tile / across;
  return {row / down, i64(row % down) * ROWS, i64(tile % across) * COLUMNS};
}

__device__ inline float* result_at(float* out, const Product& product, Corner corner, int i) {
  return out + product.batch.offset(u32(corner.matrix), product.out) +
         corner.row_of(i) * product.out.line + corner.column_of(i) * product.out.step;
}

__device__ inline bool is_inside(const Product& product, Corner corner, int i) {
  return corner.row_of(i) < product.rows && corner.column_of(i) < product.columns;
}

// A thread's values from number `first` on. `wanted` has a bit for each of all its values.
template <class T, int N>
__device__ void store_values(float* out, const Product& product, Corner corner, int first,
                             const T (&values)[N], u32 wanted = ~0u) {
#pragma unroll
  for (int run = 0; run < N; run += 4) {
    const int i = first + run;
    float* target = result_at(out, product, corner, i);
    const T* x = values + run;
    if (OUT_RUNS == ALONG_LINES && (~wanted >> i & 15) == 0 && is_inside(product, corner, i + 3)) {
      store(target, Pack<float, 4>::from({float(x[0]), float(x[1]), float(x[2]), float(x[3])}));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (wanted >> i + j & 1 && is_inside(product, corner, i + j)) {
          target[j * product.out.step] = x[j];
        }
      }
    }
  }
}

// Two rows at one place of the depth and at the next, and a column at both.
__device__ inline void multiply_step(double* d, double2 rows, double2 next, double2 column) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[4]), "+d"(d[8]), "+d"(d[12])
      : "d"(rows.x), "d"(rows.y), "d"(next.x), "d"(next.y), "d"(column.x), "d"(column.y));
}

__device__ inline void multiply(double (&sums)[VALUES], const Patch<LENGTH>& a,
                                const Patch<LENGTH>& b) {
  const auto &x = a.values, &y = b.values;
#pragma unroll
  for (int k = 0; k < LENGTH; k += 2) {
#pragma unroll
    for (int i = 0; i < PATCH_LINES; i += 2) {
#pragma unroll
      for (int j = 0; j < PATCH_LINES; ++j) {
        multiply_step(sums + 8 * i + j, {x[i][k], x[i + 1][k]}, {x[i][k + 1], x[i + 1][k + 1]},
                      {y[j][k], y[j][k + 1]});
      }
    }
  }
}

// Over every SLICES-th stretch of the depth, from number `slice` on.
template <int SLICES>
__device__ void sum_slice(double (&sums)[VALUES], const float* a, const float* b,
                          const Product& product, Corner corner, int slice) {
  constexpr int STRIDE = SLICES * WARP_DEPTH;
  const int line = lane_index() / 4 * PATCH_LINES;
  const int first = slice * WARP_DEPTH + lane_index() % 4 * LENGTH;
  const i64 row = corner.row + line, column = corner.column + line;
  const auto start = [&](const Strides& strides, i64 line) {
    const i64 matrix = product.batch.offset(u32(corner.matrix), strides);
    return matrix + line * strides.line + first * strides.step;
  };
  a += start(product.a, row), b += start(product.b, column);

  Patch<LENGTH> next_a, next_b;
  const auto fetch = [&](i64 depth_left) {
    next_a.template read<A_RUNS>(a, product.a, product.rows - row, depth_left - first);
    next_b.template read<B_RUNS>(b, product.b, product.columns - column, depth_left - first);
    a += STRIDE * product.a.step, b += STRIDE * product.b.step;
  };
  fetch(product.depth);
#pragma unroll 1
  for (i64 left = product.depth; left > slice * WARP_DEPTH; left -= STRIDE) {
    const Patch<LENGTH> this_a = next_a, this_b = next_b;
    if (left - STRIDE > slice * WARP_DEPTH) fetch(left - STRIDE);
    multiply(sums, this_a, this_b);
  }
}

// The whole block calls it. SLICES neighbouring warps share a tile's depth, and each gets its share
// of the values: VALUES / SLICES of them, from number `slice * VALUES / SLICES` on.
template <int SLICES>
__device__ void add_slices(float (&share)[VALUES / SLICES], const double (&sums)[VALUES]) {
  extern __shared__ double exchange[][VALUES][WARP];
  const int slice = warp_index() % SLICES, lane = lane_index();
  if constexpr (SLICES > 1) {
#pragma unroll
    for (int i = 0; i < VALUES; ++i) exchange[warp_index()][i][lane] = sums[i];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < VALUES / SLICES; ++i) {
    double sum = SLICES > 1 ? 0 : sums[i];
#pragma unroll
    for (int other = 0; SLICES > 1 && other < SLICES; ++other) {
      sum += exchange[warp_index() - slice + other][slice * (VALUES / SLICES) + i][lane];
    }
    share[i] = sum;
  }
}

}  // namespace matmul
