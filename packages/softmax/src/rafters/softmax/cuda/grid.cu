// Softmax of rows that fit in the registers of the whole GPU. Teams of `parts` blocks take rows in
// turn and exchange partials through global memory. While a block waits for its team, its share
// of the next row is on the way to shared memory. One read, one write; bound by memory.
//
// Blocks wait for each other, so the launch must be cooperative: all are resident, or none runs.
//
// Settings:
//   PREFETCH   the inputs can be copied asynchronously
#include "math.cuh"

// `posts` has a cleared word for each block of the team; `slots` is shared memory of that size.
__device__ Partial merge_team(const Arguments& args, Partial partial, u32 part, u64* posts,
                              u64* slots) {
  if (threadIdx.x == 0) store_relaxed(posts + part, partial.encode());
#pragma unroll 1
  for (u32 i = threadIdx.x; i < args.parts; i += blockDim.x) {
    u64 post;
    do post = load_relaxed(posts + i);
    while (post == 0);
    slots[i] = post;
  }
  __syncthreads();
  return merge(args.scale, slots, args.parts);
}

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_grid(Tensors tensors, Arguments args) {
  // Each array is read after one of a round's two barriers and written before the other.
  __shared__ u64 warp_slots[WARP];
  __shared__ u64 team_slots[MAX_PARTS];
  extern __shared__ Pack<In, PACK> stage[];

  const u32 part = blockIdx.x % args.parts, teams = gridDim.x / args.parts;
  const auto share_of = [&](u32 row) {
    return Share(tensors, Row(args, row), args.width, part * blockDim.x + threadIdx.x);
  };

  u32 row = blockIdx.x / args.parts;
  Tile next;
  await_previous_kernel();
  if constexpr (PREFETCH) share_of(row).prefetch(next, stage);
  for (; row < args.rows; row += teams) {
    const Share share = share_of(row);
    if constexpr (PREFETCH) {
      share.collect(next, stage);
    } else {
      next = share.load();
    }
    Work work(args.scale, next);
    if constexpr (PREFETCH) {
      if (row + teams < args.rows) share_of(row + teams).prefetch(next, stage);
    }
    const Partial block = merge_block(args.scale, work.reduce(), warp_slots);
    u64* posts = tensors.scratch + u64(row) * args.parts;
    work.write(share, merge_team(args, block, part, posts, team_slots));
  }
}
