// What bf16x6.cu and fp16x3.cu share: their arguments, and their tiles of 128 rows.
#pragma once
#include "accumulator_tile.cuh"
#include "float32_tensors.cuh"
#include "raw_tile.cuh"

constexpr int TILE_M = 128, CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr u32 CONSUMER_BARRIER = 1;

using RawA = RawTile<TILE_M, A_MN_MAJOR>;

struct Arguments {
  Gemm gemm;
  i64 tiles, tile_rows, tile_columns;
  ScratchLayout layout;
};

// Tiles go along a row, so that those which run together share the larger operand.
__device__ inline TileCoord tile_of(u32 tile, const Arguments& arguments) {
  const u32 rows = arguments.tile_rows, columns = arguments.tile_columns, row = tile / columns;
  return {row / rows, row % rows * TILE_M, tile % columns * TILE_N};
}
