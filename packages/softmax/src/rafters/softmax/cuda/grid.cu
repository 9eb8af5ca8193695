// Softmax of rows that fit in the registers and shared memory of the whole GPU. Each of a row's
// `parts` blocks holds a slice, posts its partial to global memory, and waits for the others. One
// read, one write; bound by memory, as long as enough blocks are loading while some wait.
//
// Nothing guarantees that a row's blocks are resident together. So a block that has polled
// `patience` times in vain reduces the missing slices itself, to the same bits, and loads its own
// again. That is slow, but cannot deadlock.
//
// Settings:
//   HELD     tiles that a thread keeps in registers
//   STAGED   tiles that it keeps in shared memory
#include "math.cuh"

constexpr u32 CLEAR = 1;
constexpr u32 NONE = ~0u;

// The columns that one block holds.
class Slice {
 public:
  __device__ Slice(const Tensors& tensors, const Arguments& args, u32 index)
      : tensors_(tensors), args_(args), row_(args, index) {}

  __device__ void load(u32 part) {
    part_ = part;
    if constexpr (STAGED > 0) {
#pragma unroll
      for (int t = 0; t < STAGED; ++t) {
        share(HELD + t).stage(slots(t));
        commit_copies();
      }
    }
#pragma unroll
    for (int t = 0; t < HELD; ++t) held_[t] = share(t).load();
  }

  // Over each warp. Takes the tiles in the order of their arrival.
  __device__ Partial reduce() const {
    Partial partial = {LOWEST_MAX, 0.f};
    add_staged<0>(partial);
#pragma unroll
    for (int t = 0; t < HELD; ++t) add(partial, held_[t]);
    return partial;
  }

  __device__ void write(Partial total) const {
#pragma unroll
    for (int t = 0; t < HELD; ++t) Work(args_.scale, held_[t]).write(share(t), total);
#pragma unroll 1
    for (int t = 0; t < STAGED; ++t) {
      Work(args_.scale, share(HELD + t).staged(slots(t))).write(share(HELD + t), total);
    }
  }

 private:
  __device__ void add(Partial& partial, const Tile& tile) const {
    partial = combine(args_.scale, partial, Work(args_.scale, tile).reduce());
  }

  template <int T>
  __device__ void add_staged(Partial& partial) const {
    if constexpr (T < STAGED) {
      await_copies<STAGED - 1 - T>();
      add(partial, share(HELD + T).staged(slots(T)));
      add_staged<T + 1>(partial);
    }
  }

  __device__ Share share(int tile) const {
    const u32 thread = (part_ * (HELD + STAGED) + tile) * blockDim.x + threadIdx.x;
    return Share(tensors_, row_, args_.width, thread);
  }

  __device__ static Pack<In, PACK>* slots(int tile) {
    extern __shared__ Pack<In, PACK> stage[];
    return stage + tile * blockDim.x * (INPUTS * PACKS);
  }

  const Tensors& tensors_;
  const Arguments& args_;
  Row row_;
  u32 part_;
  Tile held_[HELD];
};

// Copies a row's posts to `slots`. Returns a part that has not posted, or NONE.
__device__ u32 await_posts(const u64* posts, u64* slots, u32 parts, u32 own, u32 patience) {
  bool late = false;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < parts; i += blockDim.x) {
    u64 post = load_relaxed(posts + i);
    for (u32 polls = patience; post == 0 && polls > 0; --polls) post = load_relaxed(posts + i);
    slots[i] = post;
    late |= post == 0;
  }
  if (!__syncthreads_or(late)) return NONE;
  u32 part = own;  // blocks search from different places, so that they share the work
  while (slots[part] != 0) part = part + 1 < parts ? part + 1 : 0;
  return part;
}

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_grid(Tensors tensors, Arguments args) {
  // Each array is written before one of a round's two barriers and read before the other.
  __shared__ u64 warp_slots[WARP];
  __shared__ u64 part_slots[MAX_PARTS];

  await_previous_kernel();
  if (args.phases == CLEAR) {  // a launch of its own, just before the other
    release_next_kernel();
    const u64 post = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (post < args.rows * args.parts) tensors.scratch[post] = 0;
    return;
  }

  const u32 index = blockIdx.x / args.parts, own = blockIdx.x % args.parts;
  u64* posts = tensors.scratch + u64(index) * args.parts;
  Slice slice(tensors, args, index);
  for (u32 part = own, patience = args.patience;; patience = 0) {
    slice.load(part);
    const Partial partial = merge_block(args.scale, slice.reduce(), warp_slots);
    if (threadIdx.x == 0) store_relaxed(posts + part, partial.encode());
    const u32 missing = await_posts(posts, part_slots, args.parts, own, patience);
    if (missing == NONE && part == own) break;
    part = missing == NONE ? own : missing;
  }
  slice.write(merge(args.scale, part_slots, args.parts));
}
