// Rasterization: the order in which a persistent kernel takes the tiles of a matrix product.
#pragma once
#include <rafters/numeric.cuh>

namespace rafters {

struct TileIndex {
  u32 row, column;
};

// Tiles go down `group_m` rows before they go right, so that those which run together find their
// operands in L2.
__device__ inline TileIndex grouped_tile(u32 index, u32 rows, u32 columns, u32 group_m) {
  const u32 first_row = index / (group_m * columns) * group_m;
  const u32 height = min(group_m, rows - first_row), in_group = index - first_row * columns;
  return {first_row + in_group % height, in_group / height};
}

}  // namespace rafters
