// A float32 product summed in float64, as double.cuh says. It needs no scratch memory.
//
// A block takes WARPS / SLICES tiles. Latency bounds it; large products go to panel.cu.
#include "double.cuh"

namespace matmul {

struct Tensors {
  const float *a, *b;
  float* out;
};

struct Arguments {
  Product product;
  i64 tiles;
};

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(matmul::WARPS* rafters::WARP)
    matmul_double(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  const Product& product = arguments.product;
  const u32 tile = blockIdx.x * (WARPS / SLICES) + warp_index() / SLICES;
  const int slice = warp_index() % SLICES;
  const bool exists = tile < arguments.tiles;
  const Corner corner = corner_of(tile, product);

  await_previous_kernel();
  double sums[VALUES] = {};
  if (exists) sum_slice<SLICES>(sums, tensors.a, tensors.b, product, corner, slice);
  release_next_kernel();
  float share[VALUES / SLICES];
  add_slices<SLICES>(share, sums);
  if (exists) store_values(tensors.out, product, corner, slice * VALUES / SLICES, share);
}
