// Which tokens a block and its warps own.
//
// A strip is a few columns of one head and one dilation group, through all rows of all images. A
// block takes a part of a strip, a few rows in each iteration, and each warp a tile of 16 tokens.
#pragma once
#include "axis.cuh"
#include "products.cuh"
#include "split_d.cuh"

struct Iteration {
  int image, step;
  int round;   // of the step: for a query head of the GQA group, or a piece of wide values
  Range rows;  // staged
};

struct Strip {
  static constexpr bool LOOPS_OVER_GQA = GQA && OWNS_KEYS;

  const Arguments& arguments;
  Axis<ROWS> rows;
  Axis<MIDDLE> middle;
  Axis<COLUMNS> columns;
  int head, part;
  int d_split;  // which half of the head dim, if it is split
  int tile_middle = 0, tile_column;
  Range staged_middle = {0, 1}, staged_columns;

  // Heads and dilation groups share cache lines, so they are the low digits of a block's index.
  // Rows are a low digit of a warp's, so that the long boxes at a border go to different
  // schedulers.
  __device__ explicit Strip(const Arguments& arguments) : arguments(arguments) {
    u32 block = blockIdx.x, warp = warp_uniform(warp_index());
    head = pop_digit(block, arguments.heads);
    d_split = pop_digit(warp, D_SPLITS);
    u32 row_digit = IS_SEQUENCE ? 0 : pop_digit(warp, arguments.tiles[ROWS]);
    locate(columns, block, warp, tile_column, staged_columns);
    locate(middle, block, warp, tile_middle, staged_middle);
    rows.locate(arguments, block, row_digit);
    part = block;
  }

  __device__ int steps_before(int index) const {
    const int extra = min(index, arguments.long_parts) * arguments.extra_steps;
    return min(index * arguments.steps + extra, arguments.all_steps);
  }

  __device__ int iterations() const {
    return (steps_before(part + 1) - steps_before(part)) * rounds();
  }

  __device__ int rounds() const {
    return IS_WIDE ? PIECES + 1 : LOOPS_OVER_GQA ? arguments.gqa_group : 1;
  }

  // Which piece of wide values, or of their gradient, is staged; -1 for keys or queries.
  __device__ static int piece(const Iteration& iter) {
    return WRITES_PIECES ? iter.round - 1 : iter.round < PIECES ? iter.round : -1;
  }

  __device__ Iteration first_iteration() const {
    u32 image = steps_before(part);
    const int step = pop_digit(image, arguments.blocks[ROWS]);
    return {int(image), step, 0, rows.staged(step)};
  }

  __device__ Iteration after(Iteration iter) const {
    if ((LOOPS_OVER_GQA || IS_WIDE) && ++iter.round < rounds()) return iter;
    if (++iter.step == arguments.blocks[ROWS]) iter.step = 0, ++iter.image;
    return {iter.image, iter.step, 0, rows.staged(iter.step)};
  }

  __device__ int staged_head(const Iteration& iter) const {
    if constexpr (!GQA) return head;
    return OWNS_KEYS ? head * arguments.gqa_group + iter.round : head / arguments.gqa_group;
  }

  // Whether any of the warp's tile lies on the grid.
  __device__ bool is_busy(const Iteration& iter) const {
    return rows.tile(iter.step) < rows.length && tile_middle < middle.length &&
           tile_column < columns.length;
  }

  // The positions of this lane's two own tokens. The second is one n-tile after the first.
  __device__ int own_row(const Iteration& iter, int r) const {
    if constexpr (IS_SEQUENCE) return 0;
    return rows.tile(iter.step) + quad_index() / (middle.TILE * columns.TILE) * 2 + r;
  }

  __device__ int own_middle() const {
    return tile_middle + quad_index() / columns.TILE % middle.TILE;
  }

  __device__ int own_column(int r) const {
    return tile_column + (IS_SEQUENCE ? quad_index() + 8 * r : quad_index() % columns.TILE);
  }

  __device__ bool exists(const Iteration& iter, int r) const {
    const bool may_exist = own_middle() < middle.length && own_column(r) < columns.length;
    return own_row(iter, r) < (may_exist ? rows.length : 0);
  }

  // Of a token's 16-byte chunks, this lane has every fourth from this one.
  __device__ int first_chunk(int piece = 0) const {
    return (piece + d_split) * 4 * CHUNKS + quad_lane();
  }

  // The offset of the dilation group's first token in the first image.
  __device__ u32 origin(const Strides& strides, int of_head) const {
    return of_head * strides.head + rows.group * strides.group[ROWS] +
           middle.group * strides.group[MIDDLE] + columns.group * strides.group[COLUMNS];
  }

  // The offset of an own token, plus `extra`. One that is off the grid is replaced by the nearest.
  __device__ u32 own_offset(const Strides& strides, const Iteration& iter, int r,
                            u32 extra = 0) const {
    const u32 fixed = origin(strides, head) + extra +
                      min(own_middle(), middle.length - 1) * strides.position[MIDDLE] +
                      min(own_column(r), columns.length - 1) * strides.position[COLUMNS];
    return fixed + iter.image * strides.batch +
           min(own_row(iter, r), rows.length - 1) * strides.position[ROWS];
  }

  template <int DIM>
  __device__ void write(Accumulator& sums, const float (&factors)[2], char* tensor,
                        const Strides& strides, const Iteration& iter, int piece = 0) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      sums.multiply(r, factors[r]);
      const u32 offset = own_offset(strides, iter, r, Channels<DIM>::offset_of(first_chunk(piece)));
      sums.write<DIM>(exists(iter, r), tensor, offset, first_chunk(piece), r);
    }
  }

 private:
  template <int A>
  __device__ void locate(Axis<A>& axis, u32& block, u32& warp, int& tile, Range& staged) {
    if constexpr (Axis<A>::EXISTS) {
      axis.locate(arguments, block, warp);
      const int index = pop_digit(block, arguments.blocks[A]);
      tile = axis.tile(index), staged = axis.staged(index);
    }
  }
};
