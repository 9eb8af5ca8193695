// A warp's tile of 16 tokens within the block tile, and which other tiles it meets.
//
// Queries and keys have the same tiles. A tile is four lines t of four places j along the
// LANE_AXIS, and its tokens go by j / 2, then t, then j % 2. So the eight scores that a lane has of
// a pair of tiles differ in their positions on that axis alone.
#pragma once
#include "schedule.cuh"

// In shared memory, a tile has two tensors and then some scalars.
constexpr int TENSOR_BYTES = 16 * TOKEN_BYTES, SCALARS = 2 * TENSOR_BYTES,
              TILE_BYTES = SCALARS + 256;
constexpr int DS_BYTES = 16 * 16 * sizeof(T);  // of a pair of tiles

// Whether a block tile is one row of tiles, which meets the block tiles of ROW_BAND steps.
constexpr bool WALKS = ROW_BAND > 1;

// Of a block tile. If the block WALKS, each has two warps.
__device__ inline int tile_count() { return warp_count() / (1 + WALKS); }

__device__ inline int position_in_tile(int a, int j, int t) {
  if (a == LANE_AXIS) return IS_SEQUENCE ? 4 * t + j : j;
  return a == MIDDLE ? t / side_of(COLUMNS) : t % side_of(COLUMNS);
}

// The tiles that a warp's tile meets along each axis, counted from the block tile's first. If the
// block WALKS, rows count from the first of the band instead, and only `queries` has them.
struct Pairs {
  Range queries[3] = {{0, !HAS_AXIS<ROWS>}, {0, !HAS_AXIS<MIDDLE>}, {}};  // of its keys
  Range keys[3] = {{0, !HAS_AXIS<ROWS>}, {0, !HAS_AXIS<MIDDLE>}, {}};     // of its queries
  Range seen_by[2][3] = {};  // the positions that see this lane's two keys
};

struct WarpTile {
  const Arguments& arguments;
  int index;
  int place[3] = {};     // in the block tile
  int position[3] = {};  // of this lane's first token there. The second is 2 further on.
  u32 offset;            // in a stage

  // Each row of tiles starts at another scheduler, since those at a border have fewer pairs.
  __device__ explicit WarpTile(const Arguments& arguments) : arguments(arguments) {
    u32 digits = index = warp_uniform(warp_index() % tile_count());
    each_axis([&](int a) { place[a] = pop_digit(digits, arguments.tiles[a]); });
    place[COLUMNS] = u32(place[COLUMNS] + place[ROWS]) % arguments.tiles[COLUMNS];
    each_axis([&](int a) {
      position[a] = place[a] * side_of(a) + position_in_tile(a, quad_index() % 2, quad_index() / 2);
    });
    offset = offset_of(place);
  }

  __device__ u32 offset_of(const int (&at)[3]) const {
    const int line = HAS_AXIS<MIDDLE> ? at[ROWS] * arguments.tiles[MIDDLE] + at[MIDDLE] : at[ROWS];
    return (line * arguments.tiles[COLUMNS] + at[COLUMNS]) * TILE_BYTES;
  }

  __device__ int position_of(const Step& step, int a, int r) const {
    return step.start[a] + position[a] + (a == LANE_AXIS ? 2 * r : 0);
  }

  __device__ bool exists(const Step& step, int r) const {
    bool exists = true;
    each_axis([&](int a) { exists &= u32(position_of(step, a, r)) < step.length[a]; });
    return exists;
  }

  // Of this lane's token `r`, plus `extra`, where the block tile's first position has the offset
  // `first`.
  __device__ u32 token_offset(u32 first, const Strides& strides, int r, u32 extra = 0) const {
    u32 within = extra;
    each_axis([&](int a) { within += position[a] * strides.position[a]; });
    return first + within + 2 * r * strides.position[LANE_AXIS];
  }

  // The tiles whose gradients the block writes.
  __device__ Range owned(const Step& step, int a) const {
    const int overlap = arguments.overlap[a];
    const bool is_last = step.start[a] == block_tile_start(arguments, a, arguments.blocks[a] - 1);
    return {step.start[a] <= 0 ? 0 : overlap, arguments.tiles[a] - (is_last ? 0 : overlap)};
  }

  __device__ bool is_owned(const Step& step) const {
    bool is_owned = true;
    each_axis([&](int a) {
      if (a == COLUMNS || !WALKS) is_owned &= owned(step, a).contains(place[a]);
    });
    return is_uniformly(is_owned);
  }

  // From those of the step `before`. Keys that the block does not own meet only the queries that it
  // owns, and queries that it does not own meet none. Tells whether they may have changed.
  __device__ bool update(Pairs& pairs, const Step& step, const Step& before) const {
    bool has_changed = false;
    each_axis([&](int a) {
      const bool is_same =
          (step.start[a] == before.start[a]) & (step.length[a] == before.length[a]);
      if (!(WALKS && a == ROWS) && __all_sync(FULL_MASK, is_same)) return;
      has_changed = true;
      const int length = step.length[a], size = SIZE[a], stride = STRIDE[a];
      const bool is_walked = WALKS && a == ROWS;
      const int origin = step.start[a] - (is_walked ? arguments.behind[a] * side_of(a) : 0);
      Range queries = NOTHING, keys = NOTHING;
#pragma unroll
      for (int r = 0; r < (a == LANE_AXIS ? 2 : 1); ++r) {
        const int own = position_of(step, a, r);
        const auto from_origin = [&](Range x) {
          return u32(own) < length ? Range{x.first - origin, x.end - origin} : NOTHING;
        };
        pairs.seen_by[r][a] = from_origin(queries_of(own, length, size, stride, a));
        queries = hull(queries, pairs.seen_by[r][a]);
        keys = hull(keys, from_origin(keys_of(own, length, size, stride, a)));
      }
      const Range mine = owned(step, a);
      const bool is_mine = is_walked || mine.contains(place[a]);
      pairs.queries[a] = tiles_of(a, queries, is_mine ? Range{0, NOTHING.first} : mine);
      if (!is_walked) pairs.keys[a] = tiles_of(a, keys, {0, is_mine * NOTHING.first});
    });
    return has_changed;
  }

  // Where the dS of a pair of tiles lies, as far as one axis decides it.
  __device__ u32 ds_offset(int a, int key_tile, int query_tile) const {
    return key_tile * arguments.key_step[a] + query_tile * arguments.query_step[a];
  }

 private:
  static constexpr Range NOTHING = {1 << 20, 0};

  __device__ static Range hull(Range x, Range y) {
    return {min(x.first, y.first), max(x.end, y.end)};
  }

  // The tiles, among `limits`, that hold any lane's positions.
  __device__ static Range tiles_of(int a, Range positions, Range limits) {
    const int first = max(positions.first, limits.first * side_of(a));
    const int end = min(positions.end + (side_of(a) - 1), limits.end * side_of(a));
    return {__reduce_min_sync(FULL_MASK, int(u32(first) / side_of(a))),
            __reduce_max_sync(FULL_MASK, int(u32(end) / side_of(a)))};
  }
};
