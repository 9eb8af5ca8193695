// The parameters of the forward and of the backward's two passes. launch.py fills them.
#pragma once
#include "operands.cuh"

struct Arguments : Operands {
  int tiles[3];            // of a block
  int blocks[3];           // that cover the longest group; along the rows, the steps of one block
  int staged[3];           // positions in shared memory
  u32 per_row, per_width;  // for division: ceil(2^32 / tokens) of a staged row, and of its columns
  u32 row_bytes, buffer_bytes, split_d_start, extra_start;  // in shared memory
  int steps;                                                // that each part of a strip takes
  int long_parts;  // the first parts, which take `extra_steps` too
  int extra_steps;
  int drpb_axes[3];  // the strides of a head's bias gradient
};
