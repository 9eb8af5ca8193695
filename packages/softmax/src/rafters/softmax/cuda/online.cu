// Softmax of rows of any width, in two reads: one for the running maximum and sum (Milakov and
// Gimelshein's online softmax), one to write. Bound by memory, at two thirds of the copy rate
// unless the second read hits L2; it runs backwards to make that likely.
//
// With few rows, `parts` blocks share each. The two phases are then separate launches, and the
// blocks' partials pass through scratch memory.
#include "math.cuh"

constexpr u32 REDUCE = 1, WRITE = 2;

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_online(Tensors tensors, Arguments args) {
  __shared__ u64 slots[WARP];
  const u32 index = blockIdx.x / args.parts, part = blockIdx.x % args.parts;
  const Row row(args, index);
  const auto share_from = [&](i64 column) {
    const int width = min(args.width - column, i64(args.chunk));
    return Share(tensors, row.from(column), width, threadIdx.x);
  };
  const i64 step = i64(args.parts) * args.chunk;
  i64 column = i64(part) * args.chunk;
  await_previous_kernel();

  Partial total;
  if (args.phases & REDUCE) {
    RunningPartial running;
    for (; column < args.width; column += step) {
      running.add(args.scale, Work(args.scale, share_from(column).load()).reduce());
    }
    total = merge_block(args.scale, running.total(), slots);
    if (!(args.phases & WRITE)) {
      if (threadIdx.x == 0) tensors.scratch[blockIdx.x] = total.encode();
      return;
    }
  } else {
    total = merge(args.scale, tensors.scratch + u64(index) * args.parts, args.parts);
    column += (args.width - column + step - 1) / step * step;
  }

  while ((column -= step) >= 0) {
    const Share share = share_from(column);
    Work(args.scale, share.load()).write(share, total);
  }
}
