// The own token that a producer thread describes: where it lies, and what it meets.
#pragma once
#include "work_tile.cuh"

// One row of the own tile. A row without a token borrows a neighbour's position, so that it neither
// adds masking nor keeps a halo tile from being skipped.
struct Row {
  int position[RANK] = {};
  bool exists;

  __device__ Row(u32 row, const WorkTile& work) {
    if constexpr (OWNS_EXTRA) {
      position[0] = work.first_extra + row;
      exists = position[0] < work.geometry.extra_keys;
      return;
    }
    exists = row < work.geometry.own;
    row = min(row, work.geometry.own - 1);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const int at = work.own_corner(a) + (a ? pop_digit(row, work.geometry.axes[a].own) : row);
      exists &= at >= work.own[a].first;
      position[a] = max(at, work.own[a].first);
    }
  }

  // Under OWNS_EXTRA, the second axis is that of the parts.
  __device__ i64 offset(const Strides& strides, const WorkTile& work) const {
    i64 sum = work.batch * strides.batch + work.head * strides.head;
    if (OWNS_EXTRA) return sum + position[0] * strides.axes[0] + work.part * strides.axes[1];
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      sum += (work.group[a] + position[a] * work.geometry.axes[a].dilation) * strides.axes[a];
    }
    return sum;
  }
};

// What a row meets. One that lies past the extra keys meets nothing, so its consumer may skip.
struct Window {
  Range axes[RANK];

  __device__ Window(const Row& row, const WorkTile& work) {
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      axes[a] = OWNS_EXTRA && !row.exists ? Range{} : work.window_of(row.position[a], a);
    }
  }
};
