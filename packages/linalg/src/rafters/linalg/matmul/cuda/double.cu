// A float32 product accumulated in float64, without scratch memory. SPLIT_K warps share each 32 x
// 32 tile (double.cuh). Bound by latency; large products go to panel.cu.
#include "double.cuh"

struct Tensors {
  const float *a, *b;
  float* out;
};

struct Arguments {
  Gemm gemm;
  i64 tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_double(Tensors tensors, const __grid_constant__ Arguments arguments) {
  const Gemm& gemm = arguments.gemm;
  const u32 tile = blockIdx.x * (WARPS / SPLIT_K) + warp_index() / SPLIT_K;
  const int k_split = warp_index() % SPLIT_K;
  const bool exists = tile < arguments.tiles;
  const TileCoord coord = tile_coord(tile, gemm);

  pdl_wait();
  double sums[VALUES] = {};
  if (exists) accumulate_tile<SPLIT_K>(sums, tensors.a, tensors.b, gemm, coord, k_split);
  pdl_launch_dependents();
  float results[VALUES / SPLIT_K];
  reduce_split_k<SPLIT_K>(results, sums);
  if (exists) store_values(tensors.out, gemm, coord, k_split * VALUES / SPLIT_K, results);
}
