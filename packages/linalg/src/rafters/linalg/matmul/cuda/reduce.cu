// Adds up the partial results of a product whose K was split, in float64 and in a fixed order.
// Bound by latency or by L2.
//
// A thread takes 4 neighbouring columns, and SHARING warps share their splits.
#include "gemm.cuh"

constexpr int WARPS = 8;

struct Tensors {
  const float* partials;  // as [matrix][split][row][padded column]
  const float* bias;
  float* out;
};

struct Arguments {
  Gemm gemm;
  i64 splits, packs_in_row, packs;
  i64 repaired_offset;  // of their float64 twin, which holds the value of each that is NaN
};

extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    matmul_reduce(Tensors tensors, const __grid_constant__ Arguments arguments) {
  const Gemm& gemm = arguments.gemm;
  const u32 splits = arguments.splits, share = warp_index() % SHARING;
  const u32 pack = (blockIdx.x * WARPS + warp_index()) / SHARING * WARP + lane_index();
  const u32 in_row = arguments.packs_in_row, in_matrix = in_row * u32(gemm.m);
  const u32 matrix = pack / in_matrix, row = pack % in_matrix / in_row, column = pack % in_row * 4;
  const u32 first = matrix * splits * in_matrix + pack % in_matrix;
  const u32 own_splits = pack < arguments.packs ? splits : 0;
  const auto* partials = reinterpret_cast<const Pack<float, 4>*>(tensors.partials) + first;
  const auto* repaired =
      reinterpret_cast<const double*>(tensors.partials + arguments.repaired_offset);

  pdl_launch_dependents();
  pdl_wait();
  double sums[4] = {};
#pragma unroll 1
  for (u32 start = share; start < own_splits; start += LOADS * SHARING) {
    Pack<float, 4> values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const u32 split = start + i * SHARING;
      values[i] = split < splits ? partials[split * in_matrix] : Pack<float, 4>{};
    }
#pragma unroll
    for (int n = 0; n < 4 * LOADS; ++n) {
      const u64 index = u64(first + (start + n / 4 * SHARING) * in_matrix) * 4 + n % 4;
      const float value = values[n / 4][n % 4];
      sums[n % 4] += isnan(value) ? repaired[index] : value;
    }
  }
  if constexpr (SHARING > 1) {
    __shared__ double exchange[WARPS][4][WARP];
#pragma unroll
    for (int j = 0; j < 4; ++j) exchange[warp_index()][j][lane_index()] = sums[j];
    __syncthreads();
    if (share) return;
#pragma unroll
    for (int n = 4; n < 4 * SHARING; ++n) {
      sums[n % 4] += exchange[warp_index() + n / 4][n % 4][lane_index()];
    }
  }
  if (!own_splits) return;

  float* out = tensors.out + gemm.offset(matrix, gemm.out) + row * gemm.out.row;
  float results[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (column + j >= gemm.n) break;
    results[j] = gemm.biased(sums[j], tensors.bias, row, column + j);
    if (!OUT_PACKED) out[(column + j) * gemm.out.column] = results[j];
  }
  if (OUT_PACKED) st_global(out + column, Pack<float, 4>::from(results));
}
