// What all strip kernels know about a call. arguments.py fills it, and has the shared settings.
//
// Every grid has three axes here: rows, middle and columns. An image has no middle axis, and a
// sequence has only columns. A missing axis has length 1.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/reduce.cuh>

constexpr int ROWS = 0, MIDDLE = 1, COLUMNS = 2;
constexpr bool IS_SEQUENCE = RANK == 1;

template <int A>
constexpr bool HAS_AXIS = RANK > (A == COLUMNS ? 0
                                  : A == ROWS  ? 1
                                               : 2);

// `saved` is what the query pass leaves for the key pass: each query's lse and delta, or with
// SAVED_SCORES its P and dS.
struct Tensors {
  char *q, *k, *v, *out, *lse;
  char *grad, *grad_lse, *saved, *dq, *dk, *dv;
  char *mask, *extra_k, *extra_v, *rpb, *drpb, *drpb_parts, *dextra_k_parts, *dextra_v_parts;
};

// In units of ACCESS_BYTES if the tensor's rows are packed, and else in elements. Along an axis, a
// token has a dilation group, and a position in that group.
struct Strides {
  u32 batch, head, group[3], position[3], channel;
};

template <class Element, int UNIT = sizeof(Element)>
__device__ Element* element(const char* tensor, u32 offset) {
  return reinterpret_cast<Element*>(const_cast<char*>(tensor) + u64(offset) * UNIT);
}

// Of what all lanes agree on. A branch on a vote leaves ptxas the uniform registers.
__device__ inline bool is_uniformly(bool condition) { return __any_sync(FULL_MASK, condition); }

struct Operands {
  i64 rpb_head, rpb_axes[3];  // strides in bytes
  Strides q, k, v, out, lse, grad, grad_lse, saved, dq, dk, dv, mask, extra_k, extra_v;
  int length[3], dilation[3];
  u32 bias_start, drpb_start;  // in shared memory
  int heads;                   // of the tokens that this kernel owns
  int gqa_group;               // query heads per key head
  int drpb_parts;              // of each head
  int extra_keys;
  float scale;
  int all_steps;  // of a strip, through one image after another
};

extern __shared__ __align__(128) char shared_memory[];
