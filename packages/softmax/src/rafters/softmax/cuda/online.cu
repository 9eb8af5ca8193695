// Softmax of rows of any width, in two reads: one for the running maximum and sum (Milakov and
// Gimelshein's online softmax), one to write. Bound by memory, at two thirds of the copy rate
// unless the second read hits L2; it runs backwards to make that likely.
//
// With few rows, `splits` blocks share each. The two phases are then separate launches, and the
// blocks' partials pass through global memory.
#include "math.cuh"

constexpr u32 REDUCE = 1, WRITE = 2;

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_online(Tensors tensors, Arguments args) {
  __shared__ u64 warp_partials[WARP];
  const u32 index = blockIdx.x / args.splits, split = blockIdx.x % args.splits;
  const Row row(args, index);
  const auto slice_from = [&](i64 column) {
    const int width = min(args.width - column, i64(args.chunk));
    return Slice(row.from(column), width, threadIdx.x);
  };
  const i64 step = i64(args.splits) * args.chunk;
  i64 column = i64(split) * args.chunk;
  pdl_wait();

  Partial merged;
  if (args.phases & REDUCE) {
    Partial::Running running;
    for (; column < args.width; column += step) {
      running.add(args.scale,
                  Softmax(args.scale, slice_from(column).load(tensors.inputs)).reduce());
    }
    merged = running.result().block_reduce(args.scale, warp_partials);
    if (!(args.phases & WRITE)) {
      if (threadIdx.x == 0) tensors.partials[blockIdx.x] = merged.encode();
      return;
    }
  } else {
    merged =
        Partial::merge_all(args.scale, tensors.partials + u64(index) * args.splits, args.splits);
    column += (args.width - column + step - 1) / step * step;
  }

  while ((column -= step) >= 0) {
    const Slice slice = slice_from(column);
    Softmax(args.scale, slice.load(tensors.inputs)).write(tensors.output, slice, merged);
  }
}
