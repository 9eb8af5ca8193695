// Which tokens a block and its warps own.
//
// A strip is a few columns of one head and one dilation group, through all rows of all images. A
// block takes a part of a strip, a few rows in each visit, and each warp a tile of 16 tokens.
#pragma once
#include "axis.cuh"
#include "products.cuh"

struct Visit {
  int image, step;
  int member;  // which of a key head's query heads is staged
  Span rows;   // staged
};

struct Strip {
  static constexpr bool HAS_MEMBERS = config::GROUPED && config::OWNS_KEYS;

  const Arguments& arguments;
  Axis<ROWS> rows;
  Axis<MIDDLE> middle;
  Axis<COLUMNS> columns;
  int head, part;
  int slice;  // of the channels
  int tile_middle = 0, tile_column;
  Span staged_middle = {0, 1}, staged_columns;

  // Heads and dilation groups share cache lines, so they come first in a block's number. Rows
  // come early in a warp's, so that the long boxes near a border go to different schedulers.
  __device__ explicit Strip(const Arguments& arguments) : arguments(arguments) {
    u32 block = blockIdx.x, warp = __shfl_sync(ALL_LANES, warp_index(), 0);
    head = take_digit(block, arguments.heads);
    slice = take_digit(warp, config::SLICES);
    u32 row_digit = IS_SEQUENCE ? 0 : take_digit(warp, arguments.tiles[ROWS]);
    place(columns, block, warp, tile_column, staged_columns);
    place(middle, block, warp, tile_middle, staged_middle);
    rows.locate(arguments, block, row_digit);
    part = block;
  }

  __device__ int steps_before(int index) const {
    const int more = min(index, arguments.long_parts) * arguments.more_steps;
    return min(index * arguments.steps + more, arguments.all_steps);
  }

  __device__ int visits() const {
    return (steps_before(part + 1) - steps_before(part)) * members();
  }

  __device__ int members() const { return HAS_MEMBERS ? arguments.shared : 1; }

  __device__ Visit first_visit() const {
    u32 image = steps_before(part);
    const int step = take_digit(image, arguments.blocks[ROWS]);
    return {int(image), step, 0, rows.staged(step)};
  }

  __device__ Visit after(Visit visit) const {
    if (HAS_MEMBERS && ++visit.member < members()) return visit;
    if (++visit.step == arguments.blocks[ROWS]) visit.step = 0, ++visit.image;
    return {visit.image, visit.step, 0, rows.staged(visit.step)};
  }

  __device__ int staged_head(const Visit& visit) const {
    if constexpr (!config::GROUPED) return head;
    return config::OWNS_KEYS ? head * arguments.shared + visit.member : head / arguments.shared;
  }

  // Whether any of the warp's tile lies on the grid.
  __device__ bool is_busy(const Visit& visit) const {
    return rows.tile(visit.step) < rows.length && tile_middle < middle.length &&
           tile_column < columns.length;
  }

  // The positions of this lane's own tokens. Its second is one octet on from its first.
  __device__ int own_row(const Visit& visit, int half) const {
    if constexpr (IS_SEQUENCE) return 0;
    return rows.tile(visit.step) + quad() / (middle.TILE * columns.TILE) * 2 + half;
  }

  __device__ int own_middle() const { return tile_middle + quad() / columns.TILE % middle.TILE; }

  __device__ int own_column(int half) const {
    return tile_column + (IS_SEQUENCE ? quad() + 8 * half : quad() % columns.TILE);
  }

  __device__ bool exists(const Visit& visit, int half) const {
    const bool may_exist = own_middle() < middle.length && own_column(half) < columns.length;
    return own_row(visit, half) < (may_exist ? rows.length : 0);
  }

  // Of a token's 16-byte chunks, this lane has every fourth from this one.
  __device__ int first_chunk() const { return slice * 4 * CHUNKS + in_quad(); }

  // Of the dilation group's first token in the first image.
  __device__ u32 origin(const View& view, int of_head) const {
    return of_head * view.head + rows.group * view.group[ROWS] + middle.group * view.group[MIDDLE] +
           columns.group * view.group[COLUMNS];
  }

  // Of an own token, plus `more`. One that does not exist is replaced by the nearest.
  __device__ u32 own_offset(const View& view, const Visit& visit, int half, u32 more = 0) const {
    const u32 fixed = origin(view, head) + more +
                      min(own_middle(), middle.length - 1) * view.position[MIDDLE] +
                      min(own_column(half), columns.length - 1) * view.position[COLUMNS];
    return fixed + visit.image * view.batch +
           min(own_row(visit, half), rows.length - 1) * view.position[ROWS];
  }

  __device__ void write(Sums& sums, const float (&factors)[2], char* tensor, const View& view,
                        const Visit& visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums.multiply(half, factors[half]);
      sums.write(element<T, 16>(tensor, own_offset(view, visit, half, first_chunk())), half,
                 exists(visit, half));
    }
  }

 private:
  template <int A>
  __device__ void place(Axis<A>& axis, u32& block, u32& warp, int& tile, Span& staged) {
    if constexpr (Axis<A>::EXISTS) {
      axis.locate(arguments, block, warp);
      const int index = take_digit(block, arguments.blocks[A]);
      tile = axis.tile(index), staged = axis.staged(index);
    }
  }
};
