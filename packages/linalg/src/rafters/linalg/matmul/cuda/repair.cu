// Sums in float64 each element that wgmma.cu left NaN: those of lines that are not finite, and
// those in which faint values might show. All others keep their bits.
//
// Unless a flag is up, it ends after one load. Otherwise each warp searches one tile at a time, and
// the whole block computes those that hold a NaN.
#include "double.cuh"

namespace matmul {

struct Tensors {
  const float *a, *b;
  float* out;
  const char* scratch;
};

struct Arguments {
  Product product;
  i64 tiles, flags_offset, flags;
};

__device__ inline bool holds_nan(float* out, const Product& product, Corner corner) {
  const i64 column = corner.column + lane_index(), rows = product.rows - corner.row;
  out += product.batch.offset(u32(corner.matrix), product.out) + corner.row * product.out.line +
         column * product.out.step;
  bool found = false;
#pragma unroll
  for (int row = 0; row < TILE; ++row) {
    found |= isnan(row < rows && column < product.columns ? out[row * product.out.line] : 0);
  }
  return __any_sync(ALL_LANES, found);
}

__device__ inline void repair(const Tensors& tensors, const Product& product, Corner corner) {
  double sums[VALUES] = {};
  sum_slice<WARPS>(sums, tensors.a, tensors.b, product, corner, warp_index());
  float share[VALUES / WARPS];
  add_slices<WARPS>(share, sums);
#pragma unroll
  for (int j = 0; j < VALUES / WARPS; ++j) {
    const int i = warp_index() * (VALUES / WARPS) + j;
    float* target = result_at(tensors.out, product, corner, i);
    if (is_inside(product, corner, i) && isnan(*target)) *target = share[j];
  }
  __syncthreads();
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(matmul::WARPS* rafters::WARP)
    matmul_repair(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  const Product& product = arguments.product;
  const u32* flags = reinterpret_cast<const u32*>(tensors.scratch + arguments.flags_offset);

  release_next_kernel();
  await_previous_kernel();
  u32 raised = 0;
  for (u32 i = 4 * threadIdx.x; i < arguments.flags; i += 4 * WARPS * WARP) {
    const auto four = load<4>(flags + i);
    raised |= four.words[0] | four.words[1] | four.words[2] | four.words[3];
  }
  if (!__syncthreads_or(raised)) return;

  // Neighbouring tiles go to different blocks: a bad line spoils a whole row or column of them.
  __shared__ bool spoilt[WARPS];
  for (i64 first = blockIdx.x; first < arguments.tiles; first += WARPS * gridDim.x) {
    const i64 own = first + warp_index() * gridDim.x;
    const bool found =
        own < arguments.tiles && holds_nan(tensors.out, product, corner_of(own, product));
    if (lane_index() == 0) spoilt[warp_index()] = found;
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < WARPS; ++warp) {
      if (spoilt[warp]) repair(tensors, product, corner_of(first + warp * gridDim.x, product));
    }
    __syncthreads();
  }
}
