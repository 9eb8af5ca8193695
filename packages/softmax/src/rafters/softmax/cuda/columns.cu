// Softmax over an axis that is not the last. Neighbouring rows are then neighbours in memory, so
// one access takes a column of ROWS rows, neighbouring lanes take the next rows, and `parts`
// threads of the block share each row. One read if the block's registers hold its rows, else two.
// Bound by memory.
//
// Settings:
//   ROWS       rows per thread
//   RESIDENT   the block's registers hold its rows
#include "math.cuh"

static_assert(PACK == 1 && LANES == 1, "a thread reduces single columns of its own rows");

// Columns `first`, `first + parts`, ... of a thread's rows.
class Panel {
 public:
  __device__ Panel(const Tensors& tensors, const Arguments& args, const Row& row, i64 first,
                   i64 end)
      : args_(args), row_(row.from(first)), left_(min(end - first, i64(args.chunk))) {
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      const In* source = tensors.inputs[t] + row_.offsets[t];
#pragma unroll
      for (int j = 0; j < PACKS; ++j, source = pinned(source + step(t))) {
        packs_[t][j] = padding<ROWS>();
        if (holds(j)) packs_[t][j] = with_sign(load<ROWS>(source));
      }
    }
  }

  __device__ Partial reduce(int r) const {
    Tile tile;
#pragma unroll
    for (int j = 0; j < INPUTS * PACKS; ++j) {
      tile.packs[j / PACKS][j % PACKS] = packs_[j / PACKS][j % PACKS].element(r);
    }
    return Work(args_.scale, tile).reduce();
  }

  __device__ void write(Out* output, const Formula (&formulas)[ROWS]) {
    Out* target = output + row_.offsets[OUTPUT];
#pragma unroll
    for (int j = 0; j < PACKS; ++j, target = pinned(target + step(OUTPUT))) {
#pragma unroll
      for (int t = 0; t < INPUTS; ++t) packs_[t][j].forget();
      float values[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        values[r] = formulas[r](args_.scale, packs_[0][j][r], packs_[INPUTS - 1][j][r]);
      }
      if (holds(j)) store(target, Pack<Out, ROWS>::from(values));
    }
  }

 private:
  __device__ bool holds(int j) const { return j * int(args_.parts) < left_; }
  __device__ i64 step(int tensor) const { return args_.parts * row_.steps[tensor]; }

  const Arguments& args_;
  Row row_;
  int left_;
  Pack<In, ROWS> packs_[INPUTS][PACKS];
};

// A tree over the threads that share rows, which lie `spacing` apart. It works on all of the
// block's rows at once, so that each level keeps as many threads busy as it can.
__device__ void merge_parts(const Scale& scale, const Partial (&own)[ROWS], u32 spacing,
                            Formula (&formulas)[ROWS]) {
  extern __shared__ Partial slots[];
#pragma unroll
  for (int r = 0; r < ROWS; ++r) slots[threadIdx.x * ROWS + r] = own[r];
  for (u32 half = blockDim.x * ROWS / 2; half >= spacing * ROWS; half /= 2) {
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < half; i += blockDim.x) {
      slots[i] = combine(scale, slots[i], slots[i + half]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < ROWS; ++r) formulas[r] = slots[(threadIdx.x & (spacing - 1)) * ROWS + r];
}

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_columns(Tensors tensors, Arguments args) {
  const u32 spacing = blockDim.x / args.parts, part = threadIdx.x / spacing;
  const u64 index = (u64(blockIdx.x) * spacing + threadIdx.x % spacing) * ROWS;
  const Row row(args, index);
  const i64 end = index < args.rows ? args.width : 0;
  Partial partials[ROWS];
  Formula formulas[ROWS];
  await_previous_kernel();

  if constexpr (RESIDENT) {
    Panel panel(tensors, args, row, part, end);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) partials[r] = panel.reduce(r);
    merge_parts(args.scale, partials, spacing, formulas);
    panel.write(tensors.output, formulas);
  } else {
    RunningPartial running[ROWS];
    i64 column = part;
    for (; column < end; column += args.chunk) {
      const Panel panel(tensors, args, row, column, end);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) running[r].add(args.scale, panel.reduce(r));
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) partials[r] = running[r].total();
    merge_parts(args.scale, partials, spacing, formulas);
    while ((column -= args.chunk) >= 0) {
      Panel(tensors, args, row, column, end).write(tensors.output, formulas);
    }
  }
}
