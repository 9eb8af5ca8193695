// A large float32 product summed in float64, a panel per block. It needs no scratch memory.
#include "panel.cuh"

namespace matmul {

struct Tensors {
  const float *a, *b;
  float* out;
};

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(matmul::WARPS* rafters::WARP, config::RESIDENT)
    matmul_panel(matmul::Tensors tensors, const __grid_constant__ matmul::Product product) {
  using namespace matmul;
  const Corner panel = panel_of(blockIdx.x, product);
  await_previous_kernel();
  double sums[WIDTH][VALUES] = {};
  sum_panel(sums, tensors.a, tensors.b, product, panel);
  release_next_kernel();
#pragma unroll
  for (int tile = 0; tile < WIDTH; ++tile) {
    store_values(tensors.out, product, tile_in(panel, tile), 0, sums[tile]);
  }
}
