// Softmax over an axis that is not the last. Neighbouring rows are then neighbours in memory, so
// one access takes a column of a thread's ROWS rows, neighbouring lanes take the next rows, and
// `splits` threads of the block share each row. One read if the block's registers hold its rows
// (RESIDENT), else two. Bound by memory.
#include "math.cuh"

static_assert(PACK == 1 && LANES == 1, "a thread reduces single columns of its own rows");

// Columns `first`, `first + splits`, ... of a thread's rows, in registers.
class Tile {
 public:
  __device__ Tile(const Tensors& tensors, const Arguments& args, const Row& row, i64 first, i64 end)
      : args_(args), row_(row.from(first)), left_(min(end - first, i64(args.chunk))) {
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      const In* source = tensors.inputs[t] + row_.offsets[t];
#pragma unroll
      for (int j = 0; j < PACKS; ++j, source = keep_in_register(source + step(t))) {
        packs_[t][j] = Slice::padding<ROWS>();
        if (holds(j)) packs_[t][j] = Slice::with_sign(ld_global<ROWS>(source));
      }
    }
  }

  __device__ Partial reduce(int r) const {
    Fragment fragment;
#pragma unroll
    for (int j = 0; j < INPUTS * PACKS; ++j) {
      fragment.packs[j / PACKS][j % PACKS] = packs_[j / PACKS][j % PACKS].element(r);
    }
    return Softmax(args_.scale, fragment).reduce();
  }

  __device__ void write(Out* output, const Epilogue (&epilogues)[ROWS]) {
    Out* target = output + row_.offsets[OUTPUT];
#pragma unroll
    for (int j = 0; j < PACKS; ++j, target = keep_in_register(target + step(OUTPUT))) {
#pragma unroll
      for (int t = 0; t < INPUTS; ++t) packs_[t][j].make_opaque();
      float values[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        values[r] = epilogues[r](args_.scale, packs_[0][j][r], packs_[INPUTS - 1][j][r]);
      }
      if (holds(j)) st_global(target, Pack<Out, ROWS>::from(values));
    }
  }

 private:
  __device__ bool holds(int j) const { return j * int(args_.splits) < left_; }
  __device__ i64 step(int tensor) const { return args_.splits * row_.strides[tensor]; }

  const Arguments& args_;
  Row row_;
  int left_;
  Pack<In, ROWS> packs_[INPUTS][PACKS];
};

// A tree reduction over the threads that share rows, which lie `spacing` apart. It works on all of
// the block's rows at once, so that each level keeps as many threads busy as it can.
__device__ void merge_splits(const Scale& scale, const Partial (&own)[ROWS], u32 spacing,
                             Epilogue (&epilogues)[ROWS]) {
  extern __shared__ Partial partials[];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) partials[threadIdx.x * ROWS + r] = own[r];
  for (u32 half = blockDim.x * ROWS / 2; half >= spacing * ROWS; half /= 2) {
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < half; i += blockDim.x) {
      partials[i] = Partial::merge(scale, partials[i], partials[i + half]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < ROWS; ++r) epilogues[r] = partials[(threadIdx.x & (spacing - 1)) * ROWS + r];
}

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_columns(Tensors tensors, Arguments args) {
  const u32 spacing = blockDim.x / args.splits, split = threadIdx.x / spacing;
  const u64 index = (u64(blockIdx.x) * spacing + threadIdx.x % spacing) * ROWS;
  const Row row(args, index);
  const i64 end = index < args.rows ? args.width : 0;
  Partial partials[ROWS];
  Epilogue epilogues[ROWS];
  pdl_wait();

  if constexpr (RESIDENT) {
    Tile tile(tensors, args, row, split, end);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) partials[r] = tile.reduce(r);
    merge_splits(args.scale, partials, spacing, epilogues);
    tile.write(tensors.output, epilogues);
  } else {
    Partial::Running running[ROWS];
    i64 column = split;
    for (; column < end; column += args.chunk) {
      const Tile tile(tensors, args, row, column, end);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) running[r].add(args.scale, tile.reduce(r));
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) partials[r] = running[r].result();
    merge_splits(args.scale, partials, spacing, epilogues);
    while ((column -= args.chunk) >= 0) {
      Tile(tensors, args, row, column, end).write(tensors.output, epilogues);
    }
  }
}
