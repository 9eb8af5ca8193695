// Softmax over an axis that is not the last. Neighbouring rows are then neighbours in memory, so
// neighbouring lanes take different rows, and `parts` threads of the block share each row. One
// read if the block's registers hold its rows, else two. Bound by memory.
#include "math.cuh"

static_assert(PACK == 1 && LANES == 1, "a thread reduces single columns of its own row");

// A tree over the threads of one row, which lie `spacing` apart.
__device__ Partial merge_parts(const Scale& scale, Partial own, u32 spacing, Partial* slots) {
  slots[threadIdx.x] = own;
  for (u32 half = blockDim.x / 2; half >= spacing; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      const Partial other = slots[threadIdx.x + half];
      const float max = fmaxf(own.max, other.max);
      own = {max, sum_under(scale, own, max) + sum_under(scale, other, max)};
      slots[threadIdx.x] = own;
    }
  }
  __syncthreads();
  return slots[threadIdx.x & (spacing - 1)];
}

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_columns(Tensors tensors, Arguments args) {
  extern __shared__ Partial slots[];
  const u32 rows_per_block = blockDim.x / args.parts, part = threadIdx.x / rows_per_block;
  const u64 index = u64(blockIdx.x) * rows_per_block + threadIdx.x % rows_per_block;
  const Row row(args, index);
  const auto share_from = [&](i64 column) {
    const int width = index < args.rows ? min(args.width - column, i64(args.chunk)) : 0;
    return Share(tensors, row.from(column), width, part, args.parts);
  };
  await_previous_kernel();

  if constexpr (RESIDENT) {
    const Share share = share_from(0);
    Work work(args.scale, share.load());
    work.write(share, merge_parts(args.scale, work.reduce(), rows_per_block, slots));
  } else {
    RunningPartial running;
    i64 column = 0;
    for (; column < args.width; column += args.chunk) {
      running.add(args.scale, Work(args.scale, share_from(column).load()).reduce());
    }
    const Partial total = merge_parts(args.scale, running.total(), rows_per_block, slots);
    while ((column -= args.chunk) >= 0) {
      const Share share = share_from(column);
      Work(args.scale, share.load()).write(share, total);
    }
  }
}
