// Moves the fragments of `mma` between registers and a tile of a tensor in shared memory.
//
// A tile is a plane of 16 tokens for each 64 bytes of a token, in TMA's 64-byte swizzle. So all of
// a lane's accesses are constant steps from three addresses.
#pragma once
#include "tile.cuh"

// An `Accumulator` in 16 bits.
struct Rounded {
  u32 words[Accumulator::CHANNEL_TILES / 2][4];

  __device__ static Rounded of(const Accumulator& sums, float factor) {
    Rounded rounded;
#pragma unroll
    for (int i = 0; i < 2 * Accumulator::CHANNEL_TILES; ++i) {
      const float* two = sums.values[i / 2] + i % 2 * 2;
      const float scaled[2] = {two[0] * factor, two[1] * factor};
      rounded.words[i / 4][i % 4] = pair(scaled);
    }
    return rounded;
  }
};

// The B operands of a product that sums over a tile's tokens.
struct Transposed {
  u32 words[Accumulator::CHANNEL_TILES / 2][4];

  __device__ void add_product(Accumulator& sums, const u32 (&a)[4]) const {
#pragma unroll
    for (int c = 0; c < Accumulator::CHANNEL_TILES; ++c) {
      mma_sync<T>(sums.values[c], a, words[c / 2][c % 2 * 2], words[c / 2][c % 2 * 2 + 1]);
    }
  }
};

struct Fragments {
  static constexpr int PLANE_BYTES = 16 * QUAD_BYTES;

  u32 direct = swizzled(quad_index(), quad_lane());
  u32 matrices[2] = {matrix_row(0), matrix_row(2)};

  // From `direct` to this lane's chunk i of its token r.
  __device__ static int step(int r, int i) { return r * 8 * QUAD_BYTES + i * PLANE_BYTES; }

  __device__ OwnTile read(u32 tile) const {
    OwnTile own;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i)
      own.chunks[i % 2][i / 2] = staged_chunk(direct + tile, step(i % 2, i / 2));
    return own;
  }

  // own x tile^T, for a tile of Q (FIRST) or of dO (SECOND).
  template <int TENSOR>
  __device__ void multiply(float (&scores)[2][4], const OwnTile& own, u32 tile) const {
    mma_nt_with<TENSOR>(scores, own, 0,
                        [&](int n, int i) { return staged_chunk(direct + tile, step(n, i)); });
  }

  __device__ Transposed read_transposed(u32 tile) const {
    Transposed b;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) ldmatrix_trans(b.words[i], address(tile, i));
    return b;
  }

  __device__ void write(const Rounded& sums, u32 tile) const {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) stmatrix(address(tile, i), sums.words[i]);
  }

 private:
  __device__ static u32 swizzled(u32 token, u32 chunk) {
    return token * QUAD_BYTES + (chunk ^ token / 2 % 4) * 16;
  }

  __device__ static u32 matrix_row(int first_chunk) {
    return shared_address(shared_memory) +
           swizzled(lane_index() % 16, first_chunk + lane_index() / 16);
  }

  // Of the i-th 16 channels.
  __device__ u32 address(u32 tile, int i) const {
    return matrices[i % 2] + tile + i / 2 * PLANE_BYTES;
  }
};

// A pair of tiles' dS is four 8 x 8 matrices, whose rows are keys. Those of the first 8 keys come
// first. `ds` is the A operand with keys as rows.
__device__ inline void store_ds(const u32 (&ds)[4], u32 offset) {
  const u32 lane = lane_index(), row = lane % 8 + lane / 16 * 8 + lane / 8 % 2 * 16;
  stmatrix(shared_address(shared_memory) + offset + row * 16, ds);
}

__device__ inline u32 ds_address(u32 offset) {
  return shared_address(shared_memory) + offset + lane_index() * 16;
}
