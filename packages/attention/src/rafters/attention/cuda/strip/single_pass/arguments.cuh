// The parameters of the single-pass backward. launch.py fills them, from a `Tiling`.
#pragma once
#include "../operands.cuh"

struct Arguments : Operands {
  int tiles[3];    // of a block tile
  int blocks[3];   // how many block tiles cover the longest group
  int overlap[3];  // the tiles at each end of a block tile that its neighbour owns
  int shift[3];    // the first tile starts so many positions before the grid
  // A key tile's queries lie in `band` tiles, the first of which is `behind` tiles before it.
  int behind[3], band[3];
  u32 key_step[3], query_step[3];  // bytes from one tile's dS to the next one's
  int strips, interleave, steps;   // see `Schedule`
  u32 stage_bytes;                 // of a record for each token of a block tile
  u32 ds_bytes;                    // of a block tile's dS
  u32 keys_start, own_start, ds_start, schedule_start, pairs_start;  // in shared memory
};
