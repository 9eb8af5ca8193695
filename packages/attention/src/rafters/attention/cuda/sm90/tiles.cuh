// A tile of tokens in shared memory: how it is laid out, multiplied, and its results stored.
#pragma once
#include <rafters/ptx/wgmma.cuh>

#include "work_tile.cuh"

constexpr int BOX_CHANNELS = SWIZZLE_BYTES / sizeof(T);

__device__ constexpr int boxes_of(int dim) { return (dim + BOX_CHANNELS - 1) / BOX_CHANNELS; }
__device__ constexpr int k_steps(int dim) { return (dim + 15) / 16; }

constexpr int BOXES = boxes_of(D > DV ? D : DV);

// A warp's 16 tokens in registers, as the A operand of a sum over CHANNELS.
template <int CHANNELS>
using Fragments = u32[k_steps(CHANNELS)][4];

// For a result with DIM channels. Any further ones hold garbage.
template <int DIM>
using Sums = Accumulator<(DIM < 32 ? 32 : 16 * k_steps(DIM))>;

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

  // A map's coordinates are the channel, the position in a dilation group, and an offset. Channels
  // past the tensor's arrive as zeros.
  template <int DIM, int AXES>
  __device__ void load(const TensorMap& map, int offset, const int* corner, Mbarrier* barrier) {
    int coords[5] = {0, 0, 0, 0, offset};
#pragma unroll
    for (int a = 0; a < AXES; ++a) coords[AXES - a] = corner[a];
#pragma unroll
    for (int i = 0; i < boxes_of(DIM); ++i, coords[0] += BOX_CHANNELS) {
      tma_load(shared_address(boxes[i]), map, coords, barrier);
    }
  }

  // A consumer thread's two rows.
  template <int STEPS>
  __device__ void load_fragments(u32 (&fragments)[STEPS][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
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

// Stores row `r` of a consumer thread's two, times `factor`, or zeros unless it `is_kept`. A
// negative `offset` stores nothing.
template <int DIM>
__device__ void store_row(T* tensor, i64 offset, Sums<DIM>& sums, int r, float factor,
                          bool is_kept = true) {
  using Access = Pack<T, ACCESS_BYTES / sizeof(T)>;
#pragma unroll
  for (int channel = 0; channel < DIM; channel += 32) {
    u32 words[4] = {};
#pragma unroll
    for (int j = 0; j < 4 && channel + 8 * j < DIM; ++j) {
      const int i = channel / 2 + 4 * j + 2 * r;
      if (is_kept) words[j] = Pack<T, 2>::from({sums[i] * factor, sums[i + 1] * factor}).words[0];
    }
    transpose_in_quad(words);
#pragma unroll
    for (int i = 0; i < 8; i += Access::SIZE) {
      const int first = channel + lane_index() % 4 * 8 + i;
      Access part;
#pragma unroll
      for (int j = 0; j < Access::SIZE / 2; ++j) part.words[j] = words[i / 2 + j];
      st_global_if((offset >= 0) & (channel + 32 <= DIM || first < DIM), tensor + offset + first,
                   part);
    }
  }
}

// The same in float32.
template <int DIM>
__device__ void store_row(float* tensor, i64 offset, Sums<DIM>& sums, int r, float factor) {
#pragma unroll
  for (int i = 2 * r; i / 4 * 8 < DIM; i += 4) {
    const int first = i / 4 * 8 + lane_index() % 4 * 2;
    const auto pair = Pack<float, 2>::from({sums[i] * factor, sums[i + 1] * factor});
    st_global_if((offset >= 0) & (DIM % 8 == 0 || first < DIM), tensor + offset + first, pair);
  }
}
