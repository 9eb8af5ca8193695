// Softmax of rows that fit in the registers of one block. Each warp reduces its own run of
// columns, and one barrier merges them. One read, one write; bound by memory.
#include "math.cuh"

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_block(Tensors tensors, Arguments args) {
  __shared__ u64 slots[WARP];
  const Share share(tensors, Row(args, blockIdx.x), args.width, threadIdx.x);
  await_previous_kernel();
  Work work(args.scale, share.load());
  work.write(share, merge_block(args.scale, work.reduce(), slots));
}
