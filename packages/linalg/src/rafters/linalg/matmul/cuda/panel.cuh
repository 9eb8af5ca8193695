// A panel of a float32 product, accumulated in float64 by a whole block. For many neighbouring
// tiles this is faster than a warp for each. Bound by the float64 tensor cores.
//
// A panel is 4 tiles down and 2 * WIDTH across, and a warp takes WIDTH of them. One warp reads each
// strip of 32 operand rows and converts it to float64. The strip passes through double-buffered
// shared memory, in the order in which the lanes need it.
#pragma once
#include "double.cuh"

constexpr int DOWN = 4, ACROSS = WARPS / DOWN * WIDTH;

__device__ inline TileCoord panel_of(u32 panel, const Gemm& gemm) {
  return tile_coord<DOWN * TILE, ACROSS * TILE>(panel, gemm);
}

// This warp's tile number `i`. It may lie outside the result.
__device__ inline TileCoord tile_in(TileCoord panel, int i) {
  const int across = warp_index() / DOWN * WIDTH + i;
  return {panel.matrix, panel.row + warp_index() % DOWN * TILE, panel.column + across * TILE};
}

// For each half of a fragment's K, the pairs that `mma_fp64` takes.
using Strip = double2[FRAGMENT_K / 2][FRAGMENT_MN][WARP];

// A fragment of either operand while its loads are in flight. The values stay in the order of the
// loads, since moving one would wait for it.
struct Prefetched {
  float values[FRAGMENT_MN * FRAGMENT_K];

  template <int LAYOUT>
  __device__ float& at(int i, int k) {
    return values[LAYOUT == MN_MAJOR ? k * FRAGMENT_MN + i : i * FRAGMENT_K + k];
  }

  template <int LAYOUT>
  __device__ void read(const float* start, const Strides& strides, i64 mn_left, i64 k_left) {
    Fragment<FRAGMENT_K> fragment;
    fragment.template read<LAYOUT>(start, strides, mn_left, k_left);
#pragma unroll
    for (int n = 0; n < FRAGMENT_MN * FRAGMENT_K; ++n) {
      at<LAYOUT>(n / FRAGMENT_K, n % FRAGMENT_K) = fragment.values[n / FRAGMENT_K][n % FRAGMENT_K];
    }
  }

  template <int LAYOUT, bool IS_A>
  __device__ void store_as_fp64(Strip& strip) {
#pragma unroll
    for (int k = 0; k < FRAGMENT_K; k += 2) {
#pragma unroll
      for (int i = 0; i < FRAGMENT_MN; i += 2) {
        const float below = at<LAYOUT>(i + 1, k), beside = at<LAYOUT>(i, k + 1);
        strip[k / 2][i][lane_index()] = {at<LAYOUT>(i, k), IS_A ? below : beside};
        strip[k / 2][i + 1][lane_index()] = {IS_A ? beside : below, at<LAYOUT>(i + 1, k + 1)};
      }
    }
  }
};

__device__ inline void mma_half(double (&sums)[WIDTH][VALUES], const Strip* strips, int half) {
  const auto& a = strips[warp_index() % DOWN][half];
  const int lane = lane_index();
#pragma unroll
  for (int tile = 0; tile < WIDTH; ++tile) {
    const auto& b = strips[DOWN + warp_index() / DOWN * WIDTH + tile][half];
#pragma unroll
    for (int j = 0; j < FRAGMENT_MN; ++j) {
#pragma unroll
      for (int i = 0; i < FRAGMENT_MN; i += 2) {
        mma_fp64(sums[tile] + 8 * i + j, a[i][lane], a[i + 1][lane], b[j][lane]);
      }
    }
  }
}

__device__ inline void accumulate_panel(double (&sums)[WIDTH][VALUES], const float* a,
                                        const float* b, const Gemm& gemm, TileCoord panel) {
  extern __shared__ Strip stages[][DOWN + ACROSS];
  const int warp = warp_index(), first = lane_index() % 4 * FRAGMENT_K;
  const bool is_a = warp < DOWN;
  const Strides& strides = is_a ? gemm.a : gemm.b;
  const i64 strip = is_a ? panel.row + warp * TILE : panel.column + (warp - DOWN) * TILE;
  const i64 mn = strip + lane_index() / 4 * FRAGMENT_MN;
  const i64 mn_left = (is_a ? gemm.m : gemm.n) - mn;
  const float* source = (is_a ? a : b) + gemm.offset(u32(panel.matrix), strides) +
                        mn * strides.row + first * strides.column;

  // Stores the prefetched fragment in a stage, and prefetches the one with `left` of K to go.
  Prefetched prefetched = {};
  const auto advance = [&](int stage, i64 left) {
    if (is_a) {
      prefetched.template store_as_fp64<A_LAYOUT, true>(stages[stage][warp]);
      prefetched.template read<A_LAYOUT>(source, gemm.a, mn_left, left - first);
    } else if (warp < DOWN + ACROSS) {
      prefetched.template store_as_fp64<B_LAYOUT, false>(stages[stage][warp]);
      prefetched.template read<B_LAYOUT>(source, gemm.b, mn_left, left - first);
    }
    source += WARP_K * strides.column;
  };
  const i64 k_size = gemm.k_of(panel.matrix);
  advance(0, k_size);
  advance(0, k_size - WARP_K);
  __syncthreads();
  int stage = 0;
#pragma unroll 1
  for (i64 left = k_size; left > 0; left -= WARP_K, stage ^= 1) {
    // A warp that loads A and one that loads B share a tensor core. One converts while the other
    // multiplies.
    if (!is_a) mma_half(sums, stages[stage], 0);
    if (left > WARP_K) advance(stage ^ 1, left - 2 * WARP_K);
    if (is_a) mma_half(sums, stages[stage], 0);
    mma_half(sums, stages[stage], 1);
    __syncthreads();
  }
}
