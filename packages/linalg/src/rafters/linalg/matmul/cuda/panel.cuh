// A panel of a float32 product, summed in float64 by a whole block: for many neighbouring tiles,
// this is faster than a warp for each.
//
// A panel is 4 tiles down and 2 * WIDTH across, and a warp takes WIDTH of them. Each strip of 32
// lines is read and widened once, by one warp. It passes through shared memory in the order in
// which the lanes need it. The float64 tensor cores bound it.
#pragma once
#include "double.cuh"

namespace matmul {

constexpr int DOWN = 4, ACROSS = WARPS / DOWN * WIDTH;

__device__ inline Corner panel_of(u32 panel, const Product& product) {
  return corner_of<DOWN * TILE, ACROSS * TILE>(panel, product);
}

// This warp's tile number `i`. It may lie outside the result.
__device__ inline Corner tile_in(Corner panel, int i) {
  const int across = warp_index() / DOWN * WIDTH + i;
  return {panel.matrix, panel.row + warp_index() % DOWN * TILE, panel.column + across * TILE};
}

// For each half of a patch's depth, the pairs that `multiply_step` takes.
using Strip = double2[LENGTH / 2][PATCH_LINES][WARP];

// A patch on its way, whichever operand's it is. Its values stay in the order in which they were
// loaded: to move them would be to wait for them.
struct Fetched {
  float values[PATCH_LINES * LENGTH];

  template <int RUNS>
  __device__ float& at(int i, int k) {
    return values[RUNS == ACROSS_LINES ? k * PATCH_LINES + i : i * LENGTH + k];
  }

  template <int RUNS>
  __device__ void read(const float* corner, const Strides& strides, i64 lines, i64 depth) {
    Patch<LENGTH> patch;
    patch.template read<RUNS>(corner, strides, lines, depth);
#pragma unroll
    for (int n = 0; n < PATCH_LINES * LENGTH; ++n) {
      at<RUNS>(n / LENGTH, n % LENGTH) = patch.values[n / LENGTH][n % LENGTH];
    }
  }

  template <int RUNS, bool IS_A>
  __device__ void widen(Strip& strip) {
#pragma unroll
    for (int k = 0; k < LENGTH; k += 2) {
#pragma unroll
      for (int i = 0; i < PATCH_LINES; i += 2) {
        const float below = at<RUNS>(i + 1, k), beside = at<RUNS>(i, k + 1);
        strip[k / 2][i][lane_index()] = {at<RUNS>(i, k), IS_A ? below : beside};
        strip[k / 2][i + 1][lane_index()] = {IS_A ? beside : below, at<RUNS>(i + 1, k + 1)};
      }
    }
  }
};

__device__ inline void multiply_half(double (&sums)[WIDTH][VALUES], const Strip* strips, int half) {
  const auto& a = strips[warp_index() % DOWN][half];
  const int lane = lane_index();
#pragma unroll
  for (int tile = 0; tile < WIDTH; ++tile) {
    const auto& b = strips[DOWN + warp_index() / DOWN * WIDTH + tile][half];
#pragma unroll
    for (int j = 0; j < PATCH_LINES; ++j) {
#pragma unroll
      for (int i = 0; i < PATCH_LINES; i += 2) {
        multiply_step(sums[tile] + 8 * i + j, a[i][lane], a[i + 1][lane], b[j][lane]);
      }
    }
  }
}

__device__ inline void sum_panel(double (&sums)[WIDTH][VALUES], const float* a, const float* b,
                                 const Product& product, Corner panel) {
  extern __shared__ Strip stages[][DOWN + ACROSS];
  const int warp = warp_index(), first = lane_index() % 4 * LENGTH;
  const bool is_a = warp < DOWN;
  const Strides& strides = is_a ? product.a : product.b;
  const i64 strip = is_a ? panel.row + warp * TILE : panel.column + (warp - DOWN) * TILE;
  const i64 line = strip + lane_index() / 4 * PATCH_LINES;
  const i64 lines_left = (is_a ? product.rows : product.columns) - line;
  const float* source = (is_a ? a : b) + product.batch.offset(u32(panel.matrix), strides) +
                        line * strides.line + first * strides.step;

  // Widens what was fetched into a stage, and fetches from where this much of the depth is left.
  Fetched fetched = {};
  const auto advance = [&](int stage, i64 left) {
    if (is_a) {
      fetched.template widen<A_RUNS, true>(stages[stage][warp]);
      fetched.template read<A_RUNS>(source, product.a, lines_left, left - first);
    } else if (warp < DOWN + ACROSS) {
      fetched.template widen<B_RUNS, false>(stages[stage][warp]);
      fetched.template read<B_RUNS>(source, product.b, lines_left, left - first);
    }
    source += WARP_DEPTH * strides.step;
  };
  advance(0, product.depth);
  advance(0, product.depth - WARP_DEPTH);
  __syncthreads();
  int stage = 0;
#pragma unroll 1
  for (i64 left = product.depth; left > 0; left -= WARP_DEPTH, stage ^= 1) {
    // A warp of A and one of B share a tensor core. One widens while the other multiplies.
    if (!is_a) multiply_half(sums, stages[stage], 0);
    if (left > WARP_DEPTH) advance(stage ^ 1, left - 2 * WARP_DEPTH);
    if (is_a) multiply_half(sums, stages[stage], 0);
    multiply_half(sums, stages[stage], 1);
    __syncthreads();
  }
}

}  // namespace matmul
