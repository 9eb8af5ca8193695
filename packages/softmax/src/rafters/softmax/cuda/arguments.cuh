// The parameters of every softmax kernel. launch.py fills them, and describes the settings.
#pragma once
#include <rafters/rows/layout.cuh>
#include <rafters/rows/partial.cuh>

constexpr int INPUTS = BACKWARD ? 2 : 1;  // (gradient, forward result), or (x)
constexpr int OUTPUT = INPUTS;            // its index among the tensors

using Scale = SoftmaxScale<FP64_SCALE>;
using Row = RowOffsets<INPUTS + 1, UNIT_STRIDE>;

struct Tensors {
  const In* inputs[INPUTS];
  Out* output;
  u64* partials;  // scratch memory, with a word for each block
};

struct Arguments {
  i64 rows, width;
  i64 sizes[AXES];  // of the batch axes
  RowStrides<AXES> strides[INPUTS + 1];
  Scale scale;
  u32 splits;         // blocks or threads that share a row
  u32 chunk;          // columns that a streaming block holds at once
  u32 phases;         // what this launch does, where a call takes two
  u32 max_polls;      // see grid.cu
#ifdef OWN_ARGUMENTS  // a struct of fields that only one kernel has
  OWN_ARGUMENTS own;
#endif
};
