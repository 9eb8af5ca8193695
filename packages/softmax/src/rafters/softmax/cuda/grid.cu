// Softmax of rows that fit in the registers and shared memory of the whole GPU. Each of a row's
// `splits` blocks holds some columns, publishes its partial in global memory, and polls for the
// others'. One read, one write; bound by memory, as long as enough blocks load while some wait.
//
// Nothing guarantees that a row's blocks are resident together. So a block that has polled
// `max_polls` times in vain reduces the missing splits itself, to the same bits, and then loads its
// own again. That is slow, but cannot deadlock.
#include "math.cuh"

constexpr u32 NONE = ~0u;

// A block's split of a row. Each thread keeps REG_SLICES slices in registers, and SMEM_SLICES more
// in shared memory.
class Split {
 public:
  __device__ Split(const Tensors& tensors, const Arguments& args, u32 row)
      : tensors_(tensors), args_(args), row_(args, row) {}

  __device__ void load(u32 split) {
    split_ = split;
    if constexpr (SMEM_SLICES > 0) {
#pragma unroll
      for (int i = 0; i < SMEM_SLICES; ++i) {
        slice(REG_SLICES + i).copy_to_shared(tensors_.inputs, smem(i));
        cp_async_commit();
      }
    }
#pragma unroll
    for (int i = 0; i < REG_SLICES; ++i) fragments_[i] = slice(i).load(tensors_.inputs);
  }

  // Over each warp. Takes the slices in the order of their arrival.
  __device__ Partial reduce() const {
    Partial partial = {Partial::LOWEST, 0.f};
    add_from_smem<0>(partial);
#pragma unroll
    for (int i = 0; i < REG_SLICES; ++i) add(partial, fragments_[i]);
    return partial;
  }

  __device__ void write(Partial row) const {
    Out* output = tensors_.output;
#pragma unroll
    for (int i = 0; i < REG_SLICES; ++i) {
      Softmax(args_.scale, fragments_[i]).write(output, slice(i), row);
    }
#pragma unroll 1
    for (int i = 0; i < SMEM_SLICES; ++i) {
      const int own = REG_SLICES + i;
      Softmax(args_.scale, slice(own).load_shared(smem(i))).write(output, slice(own), row);
    }
  }

 private:
  const Tensors& tensors_;
  const Arguments& args_;
  Row row_;
  u32 split_;
  Fragment fragments_[REG_SLICES];

  __device__ void add(Partial& partial, const Fragment& fragment) const {
    partial = Partial::merge(args_.scale, partial, Softmax(args_.scale, fragment).reduce());
  }

  template <int I>
  __device__ void add_from_smem(Partial& partial) const {
    if constexpr (I < SMEM_SLICES) {
      cp_async_wait<SMEM_SLICES - 1 - I>();
      add(partial, slice(REG_SLICES + I).load_shared(smem(I)));
      add_from_smem<I + 1>(partial);
    }
  }

  __device__ Slice slice(int i) const {
    const u32 thread = (split_ * (REG_SLICES + SMEM_SLICES) + i) * blockDim.x + threadIdx.x;
    return Slice(row_, args_.width, thread);
  }

  __device__ static Pack<In, PACK>* smem(int i) {
    extern __shared__ Pack<In, PACK> memory[];
    return memory + i * blockDim.x * (INPUTS * PACKS);
  }
};

// Copies a row's published partials to `smem`. Returns a split that has not published, or NONE.
__device__ u32 poll_partials(const u64* partials, u64* smem, u32 splits, u32 own, u32 max_polls) {
  bool late = false;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < splits; i += blockDim.x) {
    u64 word = ld_relaxed(partials + i);
    for (u32 polls = max_polls; word == 0 && polls > 0; --polls) word = ld_relaxed(partials + i);
    smem[i] = word;
    late |= word == 0;
  }
  if (!__syncthreads_or(late)) return NONE;
  u32 split = own;  // blocks search from different starts, so that they share the work
  while (smem[split] != 0) split = split + 1 < splits ? split + 1 : 0;
  return split;
}

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_grid(Tensors tensors, Arguments args) {
  // Each array is written before one of the loop's two barriers and read before the other.
  __shared__ u64 warp_partials[WARP];
  __shared__ u64 split_partials[MAX_SPLITS];

  pdl_wait();

  const u32 row = blockIdx.x / args.splits, own = blockIdx.x % args.splits;
  u64* partials = tensors.partials + u64(row) * args.splits;
  Split held(tensors, args, row);
  for (u32 split = own, max_polls = args.max_polls;; max_polls = 0) {
    held.load(split);
    const Partial partial = held.reduce().block_reduce(args.scale, warp_partials);
    if (threadIdx.x == 0) st_relaxed(partials + split, partial.encode());
    const u32 missing = poll_partials(partials, split_partials, args.splits, own, max_polls);
    if (missing == NONE && split == own) break;
    split = missing == NONE ? own : missing;
  }
  held.write(Partial::merge_all(args.scale, split_partials, args.splits));
}
