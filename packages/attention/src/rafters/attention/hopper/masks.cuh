// Which keys of a tile a query sees.
//
// A tile's sides are not compiled in. For each axis and each position p along it, a table holds the
// tile's keys that lie at p or beyond. On each axis, a window is the difference of two such sets.
#pragma once
#include "job.cuh"
#include "shared.cuh"

// By the whole block, before a barrier. Axis RANK is that of additional keys.
__device__ inline void tabulate_key_sets(Shared& shared, const Arguments& arguments) {
  const int in_quad = warp_index() % 4;
  int inner = arguments.keys, first = 0;
#pragma unroll
  for (int a = 0; a < RANK + config::HAS_MORE; ++a) {
    const int side = a < RANK ? arguments.axes[a].keys : arguments.keys;
    inner = a < RANK ? u32(inner) / side : 1;
    int positions[2];  // of the keys that have this lane's bit in each word
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const int key = word * 128 + lane_index() / 2 * 8 + in_quad * 2 + lane_index() % 2;
      positions[word] = key < arguments.keys ? int(u32(key) / inner % side) : -1;
    }
    for (int p = uniform(warp_index() / 4); p <= side; p += CONSUMERS + 1) {
      const u64 low = __ballot_sync(ALL_LANES, positions[0] >= p);
      const u64 high = __ballot_sync(ALL_LANES, positions[1] >= p);
      if (lane_index() == 0) shared.from[first + p].lanes[in_quad] = high << 32 | low;
    }
    first += side + 1;
  }
}

// One row of a job's tile of queries. One that holds none of them takes the window of another.
struct Row {
  Span keys[RANK];
  Target target;

  __device__ Row(u32 row, const Job& job) {
    const Arguments& arguments = job.arguments;
    const Strides &out = arguments.out, &lse = arguments.lse;
    target.out = job.batch * out.batch + job.head * out.head;
    target.lse = job.batch * lse.batch + job.head * lse.head;
    bool exists = row < arguments.queries;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = arguments.axes[a];
      const int position = job.query_corner(a) + row % axis.queries;
      row /= axis.queries;
      exists &= position >= job.queries[a].first;
      keys[a] = job.keys_of(max(position, job.queries[a].first), a);
      const i64 token = job.group[a] + i64(position) * axis.dilation;
      target.out += token * out.axes[a], target.lse += token * lse.axes[a];
    }
    if (!exists) target.out = -1;
  }

  __device__ KeySet seen(const Tile& tile, const Shared& shared, const Arguments& arguments) const {
    KeySet set = {{ALL_BITS, ALL_BITS, ALL_BITS, ALL_BITS}};
    const KeySet* from = shared.from;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const int side = arguments.axes[a].keys;
      const int first = min(max(keys[a].first - tile.corner[a], 0), side);
      const int end = min(max(keys[a].end - tile.corner[a], 0), side);
      if (a == 0 && arguments.keys < KEYS || __any_sync(ALL_LANES, end - first < side)) {
        const KeySet more = from[first], less = from[end];
#pragma unroll
        for (int i = 0; i < 4; ++i) set.lanes[i] &= more.lanes[i] & ~less.lanes[i];
      }
      from += side + 1;
    }
    if (config::HAS_MORE && tile.is_additional) set = from[max(-tile.corner[0], 0)];
    return set;
  }
};
