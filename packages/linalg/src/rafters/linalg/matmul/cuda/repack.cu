// Copies an operand that wgmma.cu cannot read in place into aligned, contiguous lines.
//
// A warp takes 32 lines over 64 bytes twice, and transposes in its registers. Memory bounds it.
#include "matrices.cuh"

namespace matmul {

constexpr int RUN = 16 / sizeof(Element);
constexpr int DEPTH_LANES = 4, STRIP = WARP / DEPTH_LANES * PATCH_LINES, PATCHES = 2;

struct Tensors {
  const Element* source;
  Element* target;
};

struct Arguments {
  i64 lines, depth, padded_depth, strips, blocks_in_strip;
  Batch batch;
  Strides strides;
};

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(config::THREADS)
    matmul_repack(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  const u32 strips = arguments.strips, blocks_in_strip = arguments.blocks_in_strip;
  const u32 strip = blockIdx.x / blocks_in_strip, matrix = strip / strips;
  const i64 line = strip % strips * STRIP + lane_index() / DEPTH_LANES * PATCH_LINES;
  const i64 warp = blockIdx.x % blocks_in_strip * (THREADS / WARP) + warp_index();
  const i64 first = (warp * PATCHES * DEPTH_LANES + lane_index() % DEPTH_LANES) * RUN;
  const Strides& strides = arguments.strides;
  const Element* source =
      tensors.source + arguments.batch.offset(matrix, strides) + line * strides.line;
  Element* target = tensors.target + (matrix * arguments.lines + line) * arguments.padded_depth;

  await_previous_kernel();
  Patch<RUN> patches[PATCHES];
#pragma unroll
  for (int p = 0; p < PATCHES; ++p) {
    const i64 k = first + p * DEPTH_LANES * RUN;
    patches[p].read<RUNS>(source + k * strides.step, strides, arguments.lines - line,
                          arguments.depth - k);
  }
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < PATCH_LINES; ++i) {
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const i64 k = first + p * DEPTH_LANES * RUN;
      if (line + i < arguments.lines && k < arguments.depth) {
        const auto run = Pack<Element, RUN>::from(patches[p].values[i]);
        store(target + i * arguments.padded_depth + k, run);
      }
    }
  }
}
