// Softmax of rows that fit in the registers of one block. Each warp reduces its own run of
// columns, and one barrier merges them. One read, one write; bound by memory.
#include "math.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_block(Tensors tensors, Arguments args) {
  __shared__ u64 partials[WARP];
  const Slice slice(Row(args, blockIdx.x), args.width, threadIdx.x);
  pdl_wait();
  Softmax softmax(args.scale, slice.load(tensors.inputs));
  softmax.write(tensors.output, slice, softmax.reduce().block_reduce(args.scale, partials));
}
