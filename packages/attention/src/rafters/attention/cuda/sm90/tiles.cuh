// A tile of tokens in shared memory: how it is loaded, multiplied, and its results stored.
#pragma once
#include <rafters/ptx/wgmma.cuh>

#include "work_tile.cuh"

constexpr int BOX_CHANNELS = SWIZZLE_BYTES / sizeof(T), BOXES = D / BOX_CHANNELS;

// A warp's 16 tokens in registers, as the A operand of a sum over CHANNELS.
template <int CHANNELS>
using Fragments = u32[CHANNELS / 16][4];

// One TMA box for each 64 channels, with a row for each token.
template <int ROWS>
struct Tile {
  static constexpr int BOX_BYTES = ROWS * SWIZZLE_BYTES;

  char boxes[BOXES][BOX_BYTES];

  // A tile may have fewer tokens than rows. TMA never writes the rest, so they stay 0. The block's
  // first `threads` call this.
  __device__ void clear_spare_rows(int tokens, int threads = THREADS) {
#pragma unroll 1
    for (u32 i = tokens * SWIZZLE_BYTES + threadIdx.x * 16; i < BOX_BYTES; i += threads * 16) {
      for (char* box : boxes) *reinterpret_cast<uint4*>(box + i) = {};
    }
  }

  template <int AXES>
  __device__ void load(const TensorMap& map, int offset, const int* corner, int batch,
                       Mbarrier* barrier) {
    int coords[5] = {offset, 0, 0, 0, batch};
#pragma unroll
    for (int a = 0; a < AXES; ++a) coords[AXES - a] = corner[a];
#pragma unroll
    for (int i = 0; i < BOXES; ++i, coords[0] += BOX_CHANNELS) {
      tma_load(shared_address(boxes[i]), map, coords, barrier);
    }
  }

  // A consumer thread's two rows.
  __device__ void load_fragments(Fragments<D>& fragments) const {
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      const u32 offset = swizzled(own_row(i % 2), i / 2 % 8) + lane_index() % 4 * 4;
      fragments[i / 4][i % 4] = *reinterpret_cast<const u32*>(boxes[i / 16] + offset);
    }
  }

  // The operand for step `i` of a sum over channels, as in Q K^T.
  __device__ SmemDescriptor<false> channels(int i, u32 first_row = 0) const {
    return channels(SmemDescriptor<false>(shared_address(boxes) + first_row * SWIZZLE_BYTES), i);
  }

  __device__ static SmemDescriptor<false> channels(SmemDescriptor<false> first, int i) {
    return first.plus_bytes(i / 4 * BOX_BYTES).k_step(i % 4);
  }

  // The operand for step `i` of a sum over tokens, as in P V.
  __device__ SmemDescriptor<true, BOX_BYTES> tokens(int i) const {
    return SmemDescriptor<true, BOX_BYTES>(shared_address(boxes)).k_step(i);
  }
};

// Loads a halo tile of the grid's tensor, or of its extra keys.
__device__ inline void load_halo_tile(Tile<TILE_N>& target, const HaloTile& tile,
                                      const WorkTile& work, const TensorMap& map,
                                      const Offsets& offsets, const TensorMap& extra_map,
                                      const Offsets& extra_offsets, Mbarrier* barrier) {
  if (HAS_EXTRA && tile.is_extra) {
    target.load<1>(extra_map, tile.head * extra_offsets.head, tile.corner, work.batch, barrier);
  } else {
    int corner[RANK];
#pragma unroll
    for (int a = 0; a < RANK; ++a) corner[a] = work.grid_corner(tile, a);
    target.load<RANK>(map, work.offset(offsets, tile.head), corner, work.batch, barrier);
  }
}

__device__ inline void load_own_tile(Tile<TILE_M>& target, const WorkTile& work,
                                     const TensorMap& map, const Offsets& offsets,
                                     Mbarrier* barrier) {
  int corner[RANK];
#pragma unroll
  for (int a = 0; a < RANK; ++a) corner[a] = OWNS_EXTRA ? work.first_extra : work.own_corner(a);
  target.load<OWNS_EXTRA ? 1 : RANK>(map, work.offset(offsets, work.head), corner, work.batch,
                                     barrier);
}

// Stores row `r` of a consumer thread's two, times `factor`. A negative `offset` stores nothing.
__device__ inline void store_row(T* tensor, i64 offset, Accumulator<D>& sums, int r, float factor) {
#pragma unroll
  for (int channel = 0; channel < D; channel += 32) {
    Pack<T, 8> chunk;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = channel / 2 + 4 * j + 2 * r;
      chunk.words[j] = Pack<T, 2>::from({sums[i] * factor, sums[i + 1] * factor}).words[0];
    }
    transpose_in_quad(chunk.words);
    st_global_if(offset >= 0, tensor + offset + channel + lane_index() % 4 * 8, chunk);
  }
}

// The same in float32.
__device__ inline void store_row(float* tensor, i64 offset, Accumulator<D>& sums, int r,
                                 float factor) {
#pragma unroll
  for (int i = 2 * r; i < sums.SIZE; i += 4) {
    const auto pair = Pack<float, 2>::from({sums[i] * factor, sums[i + 1] * factor});
    st_global_if(offset >= 0, tensor + offset + i / 4 * 8 + lane_index() % 4 * 2, pair);
  }
}
