// What the strip kernels are told. `plans.py` lists the tensors, and `arguments.py` packs the rest.
//
// Every grid has three axes here: rows, middle and columns. An image has no middle axis, and a
// sequence has only columns. A missing axis has length 1.
#pragma once
#include <rafters/memory.cuh>
#include <rafters/warp.cuh>

using namespace rafters;
using config::T;

constexpr int ROWS = 0, MIDDLE = 1, COLUMNS = 2;
constexpr bool IS_SEQUENCE = config::RANK == 1;

struct Tensors {
  char *q, *k, *v, *rpb, *out, *lse;
  char *grad, *grad_lse, *statistics, *dq, *dk, *dv, *drpb, *drpb_parts;
};

// Strides, in units of 16 bytes if the tensor's rows are packed, and else in elements. A token's
// place on an axis is a dilation group, and a position in that group.
struct View {
  u32 batch, head, group[3], position[3], channel;
};

template <class Element, int UNIT = sizeof(Element)>
__device__ Element* element(const char* tensor, u32 offset) {
  return reinterpret_cast<Element*>(const_cast<char*>(tensor) + u64(offset) * UNIT);
}

struct Arguments {
  i64 rpb_head, rpb_axes[3];  // strides in bytes
  View q, k, v, out, lse, grad, grad_lse, statistics, dq, dk, dv;
  int length[3], dilation[3];
  int tiles[3];           // of a block
  int blocks[3];          // that cover the longest group; along the rows, the steps of one block
  int staged[3];          // positions in shared memory
  u32 per_row, per_line;  // 2^32 over the tokens in each, rounded up
  u32 row_bytes, ring_bytes, partners_start, bias_start, drpb_start;  // in shared memory
  int heads;       // of the tokens that this kernel owns
  int shared;      // query heads per key head
  int all_steps;   // of a strip, through one image after another
  int steps;       // that each part of it takes
  int long_parts;  // the first parts, which take `more_steps` too
  int more_steps;
  int drpb_parts;  // of each head
  float scale;
};

extern __shared__ __align__(128) char shared_memory[];
