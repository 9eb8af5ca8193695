// The gradient of the relative position bias, summed in a fixed order.
//
// A block of the dQ pass then keeps to one head, and has a table of partial sums in global memory.
// In each step both consumers leave dS in shared memory. Then each thread adds up the pairs that
// share an entry: a diagonal of dS.
#pragma once
#include "../bias.cuh"
#include "../scheduler.cuh"
#include "../tiles.cuh"

struct alignas(16) BiasGradient {
  static constexpr int SUMMING_THREADS = CONSUMERS * WARPGROUP;
  static constexpr int PITCH = TILE_N + 8;  // against bank conflicts

  T ds[BIAS_GRADIENT ? TILE_M : 1][BIAS_GRADIENT ? PITCH : 1];

  // Both consumers call this and `add`.
  __device__ static void clear(float* parts, const Geometry& geometry) {
    for (int i = threadIdx.x - WARPGROUP; i < entries(geometry); i += SUMMING_THREADS) {
      table(parts, geometry)[i] = 0;
    }
  }

  __device__ void add(const Fragments<TILE_N>& weights, const BiasStep& step, float* parts,
                      const Geometry& geometry) {
    bar_sync<SUMMING_THREADS>(CONSUMERS_BARRIER);
    const T* row = ds[(warp_index() - 4) * 16 + lane_index() % 16] + lane_index() / 16 * 8;
#pragma unroll
    for (int i = 0; i < TILE_N / 16; ++i) stmatrix(shared_address(row + 16 * i), weights[i]);
    bar_sync<SUMMING_THREADS>(CONSUMERS_BARRIER);
    // Along each axis, a diagonal is a key's place in its tile less a query's.
    Range diagonals[RANK];
    int count = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Axis& axis = geometry.axes[a];
      diagonals[a] = {max(1 - axis.own, 1 - axis.size - step.apart[a]),
                      min(axis.halo - step.missing[a], axis.size - step.apart[a])};
      count *= max(diagonals[a].size(), 0);
    }
#pragma unroll 1
    for (int i = threadIdx.x - WARPGROUP; i < count; i += SUMMING_THREADS) {
      add_diagonal(i, diagonals, step, table(parts, geometry), geometry);
    }
  }

 private:
  __device__ static int entries(const Geometry& geometry) {
    int count = 1;
#pragma unroll
    for (int a = 0; a < RANK; ++a) count *= 2 * geometry.axes[a].size - 1;
    return count;
  }

  __device__ static float* table(float* parts, const Geometry& geometry) {
    return parts + i64(blockIdx.x) * entries(geometry);
  }

  __device__ void add_diagonal(u32 digits, const Range (&diagonals)[RANK], const BiasStep& step,
                               float* sums, const Geometry& geometry) const {
    const T* first = ds[0];
    int lengths[RANK], strides[RANK], rows = PITCH, columns = 1, entries = 1;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = geometry.axes[a];
      const int diagonal =
          diagonals[a].first + (a ? pop_digit(digits, diagonals[a].size()) : digits);
      const int query = max(-diagonal, step.missing[a]);
      lengths[a] = min(axis.own, axis.halo - diagonal) - query, strides[a] = rows + columns;
      first += query * rows + (query + diagonal) * columns;
      sums += (step.apart[a] + diagonal + axis.size - 1) * entries;
      rows *= axis.own, columns *= axis.halo, entries *= 2 * axis.size - 1;
    }
    // No other thread adds to this entry between two barriers. An atomic only spares the wait.
    atomicAdd(sums, sum_along<0>(first, lengths, strides));
  }

  template <int A>
  __device__ static float sum_along(const T* first, const int* lengths, const int* strides) {
    if constexpr (A == RANK) {
      return Pack<T, 1>{{*reinterpret_cast<const unsigned short*>(first)}}[0];
    } else {
      float sum = 0;
#pragma unroll(A == RANK - 1 ? 4 : 1)
      for (int i = 0; i < lengths[A]; ++i)
        sum += sum_along<A + 1>(first + i * strides[A], lengths, strides);
      return sum;
    }
  }
};
