// The parameters of tile.cu, and how each round assigns a tile's elements to threads. A tile is
// SEGMENTS segments, each transformed independently. tile.py describes the settings.
#pragma once
#include <rafters/ptx/sync.cuh>
#include <rafters/rows/layout.cuh>

struct Tensors {
  const Source* source;
  Target* target;
  const Sign* signs;
  const Base* base;
  float* scales;
  u32* tile_counter;  // null, or a counter that starts at 0
};

struct FastDivisor {
  u64 size;
  u64 inverse;  // (2^64 - 1) / size

  // Division by a multiplication. `/` would branch, and then each round would divide anew.
  __device__ u64 divide(u64 x) const {
    const u64 estimate = __umul64hi(x, inverse);
    return estimate + (x - estimate * size >= size);
  }
};

struct Arguments {
  RowStrides<AXES> source, target, columns;  // of segments; the last gives their first column
  FastDivisor axes[AXES];
  u64 segments;
  i64 width;
  i64 sign_stride;
  float pre_scale, post_scale;
};

constexpr u32 SEGMENT = ORDER << BITS;
constexpr u32 TILE = SEGMENTS * SEGMENT;
constexpr u32 PART = TILE / CLUSTER;  // what one block keeps in shared memory
constexpr int ROUND_COUNT = sizeof(ROUNDS) / sizeof(ROUNDS[0]);

template <class T>
__device__ constexpr T min_of(T a, T b) {
  return a < b ? a : b;
}

__device__ constexpr int popcount(u32 mask) { return mask ? 1 + popcount(mask & (mask - 1)) : 0; }

__device__ constexpr u32 lowest_bit(u32 mask) { return mask & (0u - mask); }

// Moves the low bits of `x` to the positions of MASK's bits, as x86's `pdep` does.
template <u32 MASK>
__device__ constexpr u32 deposit_bits(u32 x) {
  if constexpr (MASK == 0) {
    return 0;
  } else {
    constexpr u32 REST = MASK & (MASK + lowest_bit(MASK)), RUN = MASK ^ REST;
    if constexpr (RUN >> 31) {
      return x * lowest_bit(MASK);
    } else {
      constexpr int LENGTH = popcount(RUN);
      return (x * lowest_bit(MASK) & RUN) | deposit_bits<REST>(x >> LENGTH);
    }
  }
}

// A task is what a thread holds at once: a register slot for each value of the index bits in the
// mask REGISTERS, in each of COUNT rows of the base. The other bits of the index number the tasks.
template <u32 REGISTERS_, int COUNT = 1>
struct Round {
  static constexpr u32 REGISTERS = REGISTERS_;
  static constexpr int SLOTS = 1 << popcount(REGISTERS);
  static constexpr int PACK = lowest_bit(~REGISTERS);  // so many slots are neighbours in memory
  static constexpr u32 TASKS = PART / (SLOTS * COUNT);
  static constexpr int ITERS = (TASKS + THREADS - 1) / THREADS;

  __device__ static u32 own_task(int iter) { return iter * THREADS + threadIdx.x; }

  __device__ static bool has_task(int iter) {
    return (iter + 1) * THREADS <= TASKS || own_task(iter) < TASKS;
  }

  __device__ static bool warp_has_task(int iter) {
    return (iter + 1) * THREADS <= TASKS || own_task(iter) / WARP * WARP < TASKS;
  }

  // A thread without a task repeats the last one, for its warp's shuffles, and stores nothing.
  __device__ static u32 task(int iter) {
    return blockIdx.x % CLUSTER * TASKS + (has_task(iter) ? own_task(iter) : TASKS - 1);
  }

  // A slot's index in the tile is its task's origin plus its offset.
  __device__ static u32 origin(int iter) { return deposit_bits<~REGISTERS>(task(iter)); }
  __device__ static u32 offset(int slot) { return deposit_bits<REGISTERS>(slot); }
};

// The column of an index in a segment, counted from the segment's first column.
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
struct Location {
  const Tensors& tensors;
  const Arguments& arguments;
  i64 source, target, column;
  bool exists;

  __device__ Location(const Tile& tile, u32 index)
      : tensors(tile.tensors), arguments(tile.arguments) {
    u64 segment = tile.number * SEGMENTS + (SEGMENTS == 1 ? 0 : index / SEGMENT);
    exists = SEGMENTS == 1 || segment < arguments.segments;
    if (!exists) segment = arguments.segments - 1;

    column = column_of(SEGMENTS == 1 ? index : index % SEGMENT);
    source = column * (SOURCE_STRIDED ? arguments.source.column : 1);
    target = column * (TARGET_STRIDED ? arguments.target.column : 1);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u64 rest = axis + 1 < AXES ? arguments.axes[axis].divide(segment) : 0;
      const i64 along = segment - rest * arguments.axes[axis].size;
      source += along * arguments.source.batch[axis];
      target += along * arguments.target.batch[axis];
      column += along * arguments.columns.batch[axis];
      segment = rest;
    }
  }
};
