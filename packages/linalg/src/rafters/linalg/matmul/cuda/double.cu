// A float32 product accumulated in float64, without scratch memory. SHARING warps share each 32 x
// 32 tile (double.cuh). Bound by latency; large products go to panel.cu.
#include "double.cuh"

struct Tensors {
  const float *a, *b, *bias;
  float* out;
};

struct Arguments {
  Gemm gemm;
  i64 tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_double(Tensors tensors, const __grid_constant__ Arguments arguments) {
  const Gemm& gemm = arguments.gemm;
  const u32 tile = blockIdx.x * (WARPS / SHARING) + warp_index() / SHARING;
  const int share = warp_index() % SHARING;
  const bool exists = tile < arguments.tiles;
  const TileCoord coord = tile_coord(tile, gemm);

  pdl_wait();
  double sums[VALUES] = {};
  if (exists) accumulate_tile<SHARING>(sums, tensors.a, tensors.b, gemm, coord, share);
  pdl_launch_dependents();
  double results[VALUES / SHARING];
  reduce_in_block<SHARING>(results, sums);
  if (exists)
    store_values({tensors.out, tensors.bias}, gemm, coord, share * VALUES / SHARING, results);
}
