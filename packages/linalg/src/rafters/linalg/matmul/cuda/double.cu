// A float32 product summed in float64, as double.cuh says. It needs no scratch memory.
//
// A block takes WARPS / SLICES tiles. Latency bounds small products, and L1 large ones.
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
  if (!exists) return;

#pragma unroll
  for (int run = 0; run < VALUES / SLICES; run += 4) {
    const int i = slice * (VALUES / SLICES) + run;
    float* target = result_at(tensors.out, product, corner, i);
    const float* values = share + run;
    if (OUT_RUNS == ALONG_LINES && is_inside(product, corner, i + 3)) {
      store(target, Pack<float, 4>::from({values[0], values[1], values[2], values[3]}));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (is_inside(product, corner, i + j)) target[j * product.out.step] = values[j];
      }
    }
  }
}
