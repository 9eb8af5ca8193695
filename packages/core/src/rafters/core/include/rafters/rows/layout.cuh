// Where a tensor's rows lie: the device side of `TensorSpec`. Strides count elements, and batch
// axes are listed innermost first.
#pragma once
#include <rafters/numeric.cuh>

namespace rafters {

template <int AXES>
struct RowStrides {
  i64 column, batch[AXES];
};

// The offset of entry `index` of a batch. The divisions take place in Index.
template <class Index, class Size, int AXES>
__device__ i64 batch_offset(Index index, const Size (&sizes)[AXES], const i64 (&strides)[AXES]) {
  i64 offset = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const Index outer = axis == AXES - 1 ? 0 : index / Index(sizes[axis]);
    offset += (index - outer * Index(sizes[axis])) * strides[axis];
    index = outer;
  }
  return offset;
}

// One row of several tensors of one shape. Bit t of UNIT_STRIDE: tensor t's rows are contiguous.
template <int TENSORS, u32 UNIT_STRIDE>
struct RowOffsets {
  i64 offsets[TENSORS], strides[TENSORS];

  // `args` has the batch axes' `sizes`, and a RowStrides for each tensor in `strides`.
  template <class Arguments>
  __device__ RowOffsets(const Arguments& args, u64 row) {
    constexpr int AXES = sizeof(args.sizes) / sizeof(i64);
#pragma unroll
    for (int t = 0; t < TENSORS; ++t) {
      offsets[t] = 0, strides[t] = UNIT_STRIDE >> t & 1 ? 1 : args.strides[t].column;
    }
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u64 outer = axis == AXES - 1 ? 0 : row / args.sizes[axis];
      const i64 index = row - outer * args.sizes[axis];
#pragma unroll
      for (int t = 0; t < TENSORS; ++t) offsets[t] += index * args.strides[t].batch[axis];
      row = outer;
    }
  }

  __device__ i64 offset(int t, i64 column) const { return offsets[t] + column * strides[t]; }

  // The rest of the row, from `column` on.
  __device__ RowOffsets from(i64 column) const {
    RowOffsets rest = *this;
#pragma unroll
    for (int t = 0; t < TENSORS; ++t) rest.offsets[t] = offset(t, column);
    return rest;
  }
};

}  // namespace rafters
