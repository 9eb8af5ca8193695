// Softmax of short rows. A row lives in the registers of one warp, or of a part of it, so the
// threads exchange by shuffles alone. One read, one write; bound by memory.
#include "math.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_warp(Tensors tensors, Arguments args) {
  const u64 row = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
  // Lanes past the last row hold no column, but stay for the shuffles.
  const Slice slice(Row(args, row), row < args.rows ? args.width : 0, threadIdx.x % LANES);
  pdl_wait();
  Softmax softmax(args.scale, slice.load(tensors.inputs));
  softmax.write(tensors.output, slice, softmax.reduce());
}
