// Which block tile a block takes in each iteration.
//
// A strip is a column of block tiles in one image and dilation group. Neighbouring strips share
// cache lines, so `interleave` of them go to blocks that run side by side. Each such block goes on
// with every `interleave`-th strip, and takes `steps` of the `all_steps` block tiles in those.
#pragma once
#include "../products.cuh"
#include "arguments.cuh"

// The axis along which a lane's tokens lie: four of the other kind, and two of its own.
constexpr int LANE_AXIS = IS_SEQUENCE ? COLUMNS : ROWS;

// Calls `visit(a)` for each axis that exists, from the columns to the rows.
__device__ void each_axis(auto visit) {
  visit(COLUMNS);
  if constexpr (HAS_AXIS<MIDDLE>) visit(MIDDLE);
  if constexpr (HAS_AXIS<ROWS>) visit(ROWS);
}

// Of a tile.
__device__ inline int side_of(int a) { return TILE[a]; }

__device__ inline int block_tile_start(const Arguments& arguments, int a, int index) {
  return index * (arguments.tiles[a] - 2 * arguments.overlap[a]) * side_of(a) - arguments.shift[a];
}

// One block tile.
struct alignas(16) Step {
  int start[3];   // its first position in its dilation group
  int length[3];  // of that group; 0 if there is no such block tile
  u32 q, k, v, out, lse, grad, grad_lse, dq, dk, dv;  // the offsets of that position
};

// The divisions behind a `Step` would take a tenth of an iteration, so each lane of one warp works
// out another one, ahead of their use, into a circular buffer in shared memory.
struct Schedule {
  static constexpr int CAPACITY = WARP;

  const Arguments& arguments;
  int head, first_strip;
  int first, count;  // the steps that this block owns

  __device__ explicit Schedule(const Arguments& arguments) : arguments(arguments) {
    u32 block = blockIdx.x;
    head = pop_digit(block, arguments.heads);
    first_strip = pop_digit(block, arguments.interleave);
    first = block * arguments.steps, count = min(arguments.steps, arguments.all_steps - first);
  }

  // Steps count from this block's first own one. It also reads a few on either side of its own.
  __device__ Step& operator[](int step) const {
    return reinterpret_cast<Step*>(shared_memory + arguments.schedule_start)[u32(step) % CAPACITY];
  }

  __device__ bool owns(int step) const { return u32(step) < count; }

  // Before a barrier.
  __device__ void start() const { fill(-PAST, CAPACITY); }

  // In each iteration, between its barriers.
  __device__ void refill(int step) const {
    if (step > 0 && step % (CAPACITY / 2) == 0) fill(step + CAPACITY / 2 - PAST, CAPACITY / 2);
  }

 private:
  static constexpr int PAST = 8;  // how many steps before the current one stay in the buffer

  // By the last warp.
  __device__ void fill(int from, int steps) const {
    if (warp_index() != warp_count() - 1 || lane_index() >= steps) return;
    const int step = from + lane_index();
    u32 digits = first + step;
    int index[3], group[3];
    index[LANE_AXIS] = pop_digit(digits, arguments.blocks[LANE_AXIS]);
    digits = digits * arguments.interleave + first_strip;
    const bool exists = u32(first + step) < arguments.all_steps && digits < arguments.strips &&
                        step > -ROW_BAND && step < count + ROW_BAND - 1;
    Step found = {};
    each_axis([&](int a) {
      if (a != LANE_AXIS) index[a] = pop_digit(digits, arguments.blocks[a]);
      group[a] = pop_digit(digits, arguments.dilation[a]);
      found.start[a] = block_tile_start(arguments, a, index[a]);
      found.length[a] = exists * group_length(arguments.length[a], group[a], arguments.dilation[a]);
    });
    const auto offset = [&](const Strides& strides) {
      u32 sum = digits * strides.batch + head * strides.head;
      each_axis([&](int a) {
        sum += group[a] * strides.group[a] + found.start[a] * strides.position[a];
      });
      return exists ? sum : 0;
    };
    found.q = offset(arguments.q), found.k = offset(arguments.k), found.v = offset(arguments.v);
    found.out = offset(arguments.out), found.lse = offset(arguments.lse);
    found.grad = offset(arguments.grad), found.grad_lse = offset(arguments.grad_lse);
    found.dq = offset(arguments.dq), found.dk = offset(arguments.dk);
    found.dv = offset(arguments.dv);
    (*this)[step] = found;
  }
};
