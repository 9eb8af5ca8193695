// Copies an operand that TMA cannot read in place into aligned K-major rows. A warp takes 32 rows
// of 128 bytes, and transposes in its registers. Bound by memory.
#include "gemm.cuh"

constexpr int PACK = 16 / sizeof(Element);
constexpr int K_LANES = 4, STRIP = WARP / K_LANES * FRAGMENT_MN, FRAGMENTS = 2;

struct Tensors {
  const Element* source;
  Element* target;
};

struct Arguments {
  i64 rows, k, padded_k, strips, blocks_in_strip;
  i64 batch[AXES];
  Strides strides;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_repack(Tensors tensors, const __grid_constant__ Arguments arguments) {
  const u32 strips = arguments.strips, blocks_in_strip = arguments.blocks_in_strip;
  const u32 strip = blockIdx.x / blocks_in_strip, matrix = strip / strips;
  const i64 mn = strip % strips * STRIP + lane_index() / K_LANES * FRAGMENT_MN;
  const i64 warp = blockIdx.x % blocks_in_strip * (THREADS / WARP) + warp_index();
  const i64 first = (warp * FRAGMENTS * K_LANES + lane_index() % K_LANES) * PACK;
  const Strides& strides = arguments.strides;
  const Element* source =
      tensors.source + batch_offset(matrix, arguments.batch, strides.batch) + mn * strides.row;
  Element* target = tensors.target + (matrix * arguments.rows + mn) * arguments.padded_k;

  pdl_wait();
  Fragment<PACK> fragments[FRAGMENTS];
#pragma unroll
  for (int p = 0; p < FRAGMENTS; ++p) {
    const i64 column = first + p * K_LANES * PACK;
    fragments[p].read<LAYOUT>(source + column * strides.column, strides, arguments.rows - mn,
                              arguments.k - column);
  }
  pdl_launch_dependents();
#pragma unroll
  for (int i = 0; i < FRAGMENT_MN; ++i) {
#pragma unroll
    for (int p = 0; p < FRAGMENTS; ++p) {
      const i64 column = first + p * K_LANES * PACK;
      if (mn + i < arguments.rows && column < arguments.k) {
        const auto pack = Pack<Element, PACK>::from(fragments[p].values[i]);
        st_global(target + i * arguments.padded_k + column, pack);
      }
    }
  }
}
