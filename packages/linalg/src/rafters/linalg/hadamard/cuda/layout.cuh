// A tile, and how each round deals it out to threads. passes.py and schedule.py define the terms.
#pragma once
#include <rafters/warp.cuh>

namespace hadamard {
using namespace rafters;
using namespace config;

struct Tensors {
  const Source* source;
  Target* target;
  const Sign* signs;
  const Base* base;
  float* scales;
  u32* tickets;  // null, or a counter that starts at 0
};

struct View {
  i64 column_stride;
  i64 strides[AXES];
};

struct Axis {
  u64 size;
  u64 inverse;  // (2^64 - 1) / size

  // `/` would branch, and then each round would divide anew.
  __device__ u64 divide(u64 x) const {
    const u64 guess = __umul64hi(x, inverse);
    return guess + (x - guess * size >= size);
  }
};

struct Arguments {
  View source, target, columns;
  Axis axes[AXES];
  u64 segments;
  i64 width;
  i64 sign_stride;
  float before, after;
};

constexpr u32 SEGMENT = ORDER << BITS;
constexpr u32 TILE = SEGMENTS * SEGMENT;
constexpr u32 PART = TILE / CLUSTER;  // what one block keeps in shared memory
constexpr int ROUND_COUNT = sizeof(ROUNDS) / sizeof(ROUNDS[0]);

template <class T>
__device__ constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

__device__ constexpr int ones(u32 mask) { return mask ? 1 + ones(mask & (mask - 1)) : 0; }

__device__ constexpr u32 lowest(u32 mask) { return mask & (0u - mask); }

// Moves the low bits of `x` to the places that MASK names.
template <u32 MASK>
__device__ constexpr u32 spread(u32 x) {
  if constexpr (MASK == 0) {
    return 0;
  } else {
    constexpr u32 REST = MASK & (MASK + lowest(MASK)), RUN = MASK ^ REST;
    if constexpr (RUN >> 31) {
      return x * lowest(MASK);
    } else {
      constexpr int LENGTH = ones(RUN);
      return (x * lowest(MASK) & RUN) | spread<REST>(x >> LENGTH);
    }
  }
}

// A task is what a thread holds at once: a slot for each setting of the index bits in REGISTERS,
// in each of COUNT rows of the base.
template <u32 REGISTERS_, int COUNT = 1>
struct Round {
  static constexpr u32 REGISTERS = REGISTERS_;
  static constexpr int SLOTS = 1 << ones(REGISTERS);
  static constexpr int RUN = lowest(~REGISTERS);  // so many slots are neighbours in memory
  static constexpr u32 TASKS = PART / (SLOTS * COUNT);
  static constexpr int TURNS = (TASKS + THREADS - 1) / THREADS;

  __device__ static u32 own_task(int turn) { return turn * THREADS + threadIdx.x; }

  __device__ static bool has_task(int turn) {
    return (turn + 1) * THREADS <= TASKS || own_task(turn) < TASKS;
  }

  __device__ static bool warp_has_task(int turn) {
    return (turn + 1) * THREADS <= TASKS || own_task(turn) / WARP * WARP < TASKS;
  }

  // A thread without one repeats the last, and stores nothing: its warp may need its lane.
  __device__ static u32 task(int turn) {
    return blockIdx.x % CLUSTER * TASKS + (has_task(turn) ? own_task(turn) : TASKS - 1);
  }

  // A slot's index in the tile is its task's origin plus its offset.
  __device__ static u32 origin(int turn) { return spread<~REGISTERS>(task(turn)); }
  __device__ static u32 offset(int slot) { return spread<REGISTERS>(slot); }
};

// Of an index in a segment, counted from the segment's first.
__device__ inline i64 column_of(u32 index) {
  if constexpr (GAP == 0) return index;
  return (index & ((1u << SKIPPED) - 1)) + (i64(index >> SKIPPED) << (SKIPPED + GAP));
}

struct Tile {
  const Tensors& tensors;
  const Arguments& arguments;
  u64 number;
};

// Where an index of a tile lies in the tensors. A tile that overhangs repeats the last segment.
struct Place {
  const Tensors& tensors;
  const Arguments& arguments;
  i64 source, target, column;
  bool exists;

  __device__ Place(const Tile& tile, u32 index) : tensors(tile.tensors), arguments(tile.arguments) {
    u64 segment = tile.number * SEGMENTS + (SEGMENTS == 1 ? 0 : index / SEGMENT);
    exists = SEGMENTS == 1 || segment < arguments.segments;
    if (!exists) segment = arguments.segments - 1;

    column = column_of(SEGMENTS == 1 ? index : index % SEGMENT);
    source = column * (SOURCE_STRIDED ? arguments.source.column_stride : 1);
    target = column * (TARGET_STRIDED ? arguments.target.column_stride : 1);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u64 rest = axis + 1 < AXES ? arguments.axes[axis].divide(segment) : 0;
      const i64 along = segment - rest * arguments.axes[axis].size;
      source += along * arguments.source.strides[axis];
      target += along * arguments.target.strides[axis];
      column += along * arguments.columns.strides[axis];
      segment = rest;
    }
  }
};

}  // namespace hadamard
