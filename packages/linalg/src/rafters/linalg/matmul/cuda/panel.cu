// A large float32 product accumulated in float64, a panel (panel.cuh) per block, without scratch.
#include "panel.cuh"

struct Tensors {
  const float *a, *b, *bias;
  float* out;
};

using Arguments = Gemm;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    matmul_panel(Tensors tensors, const __grid_constant__ Gemm gemm) {
  const TileCoord panel = panel_of(blockIdx.x, gemm);
  pdl_wait();
  double sums[WIDTH][VALUES] = {};
  accumulate_panel(sums, tensors.a, tensors.b, gemm, panel);
  pdl_launch_dependents();
#pragma unroll
  for (int tile = 0; tile < WIDTH; ++tile) {
    store_values({tensors.out, tensors.bias}, gemm, tile_in(panel, tile), 0, sums[tile]);
  }
}
