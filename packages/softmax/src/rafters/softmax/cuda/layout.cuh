// The kernels' arguments, and where a row lies in each tensor. `plan.py` packs them.
//
// Settings:
//   In, Out    the types read and written
//   BACKWARD   the inputs are (gradient, forward result) instead of (x)
//   AXES       how many batch axes are left once neighbours are merged
//   UNIT       bit t is set if tensor t's columns are contiguous
//   DENSE      bit t is set if its packs are aligned too
#pragma once
#include <rafters/numeric.cuh>

using namespace rafters;
using namespace config;

constexpr int INPUTS = BACKWARD ? 2 : 1;
constexpr int OUTPUT = INPUTS;  // its number among the tensors

struct Tensors {
  const In* inputs[INPUTS];
  Out* output;
  u64* scratch;
};

struct Scale {
  double wide;
  float narrow;
  float binary;  // 2 * log2(e) * scale
};

struct Arguments {
  i64 rows, width;
  i64 sizes[AXES];  // innermost first
  struct {
    i64 column, batch[AXES];
  } strides[INPUTS + 1];
  Scale scale;
  u32 parts;     // blocks or threads that share a row
  u32 chunk;     // columns that a streaming block holds at once
  u32 phases;    // what this launch does, where a call takes two
  u32 patience;  // see grid.cu
};

__device__ constexpr bool is_dense(int tensor) { return DENSE >> tensor & 1; }

// A row of all tensors, from some column on.
struct Row {
  i64 offsets[INPUTS + 1];
  i64 steps[INPUTS + 1];

  __device__ Row(const Arguments& args, u64 row) {
#pragma unroll
    for (int t = 0; t <= OUTPUT; ++t) {
      offsets[t] = 0;
      steps[t] = UNIT >> t & 1 ? 1 : args.strides[t].column;
    }
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u64 outer = axis == AXES - 1 ? 0 : row / args.sizes[axis];
      const i64 index = row - outer * args.sizes[axis];
#pragma unroll
      for (int t = 0; t <= OUTPUT; ++t) offsets[t] += index * args.strides[t].batch[axis];
      row = outer;
    }
  }

  __device__ i64 offset(int tensor, i64 column) const {
    return offsets[tensor] + column * steps[tensor];
  }

  __device__ Row from(i64 column) const {
    Row rest = *this;
#pragma unroll
    for (int t = 0; t <= OUTPUT; ++t) rest.offsets[t] = offset(t, column);
    return rest;
  }
};
