// The one read of a whole row. It leaves a summary in the shared memory of a cluster's blocks: each
// group's maximum, and each chunk's softmax partial. Neither depends on who computes it.
#pragma once
#include "row.cuh"

struct ChunkPartial {
  // `row_max` is NaN if a logit is: `max_or_nan` gives a NaN that `warp_max` puts above all else.
  float row_max, row_sum;
};

// A lane's part of a chunk.
struct Chunk {
  Pack<T, PACK> packs[GROUP_LANES];

  __device__ void load(const Row& row, u32 chunk) {
#pragma unroll
    for (int j = 0; j < GROUP_LANES; ++j) {
      packs[j] = row.pack_at(chunk * CHUNK + (j * WARP + lane_index()) * PACK);
    }
  }

  // The group of the chunk whose maximum `group_max` gives to this lane.
  __device__ static u32 own_group() {
    return lane_index() % GROUP_LANES * (WARP / GROUP_LANES) + lane_index() / GROUP_LANES;
  }

  __device__ float group_max() const {
    float maxima[GROUP_LANES];
#pragma unroll
    for (int j = 0; j < GROUP_LANES; ++j) {
      maxima[j] = packs[j][0];
#pragma unroll
      for (int i = 1; i < PACK; ++i) maxima[j] = max_or_nan(maxima[j], packs[j][i]);
    }
    return warp_reduce_scatter(maxima, [](float a, float b) { return max_or_nan(a, b); });
  }

  __device__ float sum(const Row& row, float chunk_max) {
    float sums[2] = {};
#pragma unroll
    for (int j = 0; j < GROUP_LANES; ++j) {
      packs[j].make_opaque();
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        sums[i % 2] += ex2_approx(row.log2_share(packs[j][i], fmaxf(chunk_max, -FLOAT_MAX)));
      }
    }
    return warp_sum(sums[0] + sums[1]);
  }
};

// The same variable in another block of the cluster.
template <class U>
__device__ U* in_block(u32 rank, U* shared) {
  if constexpr (CLUSTER > 1) return map_generic_rank(shared, rank);
  return shared;
}

struct Summary {
  ChunkPartial* partials;
  float* group_maxima;

  // A cluster's blocks take the chunks in turn.
  __device__ static u32 first_chunk() { return warp_index() * CLUSTER + block_rank(); }

  // `chunk` holds the first. Only block 0 goes on with an unfiltered draw, and needs no groups.
  __device__ void read(const Row& row, Chunk& chunk, bool needs_total, bool is_filtered) const {
    const u32 receivers = is_filtered || PROBS ? CLUSTER : 1;
#pragma unroll 1
    for (u32 i = first_chunk(); i < row.chunks();) {
      const float group_max = chunk.group_max();
      ChunkPartial partial = {warp_max(group_max)};
      if (needs_total) partial.row_sum = chunk.sum(row, partial.row_max);
      const u32 done = i;
      if ((i += THREADS / WARP * CLUSTER) < row.chunks()) chunk.load(row, i);
      if (lane_index() < receivers) *in_block(lane_index(), partials + done) = partial;
#pragma unroll 2
      for (u32 rank = 0; rank < CLUSTER && is_filtered; ++rank) {
        *in_block(rank, group_maxima + done * WARP + Chunk::own_group()) = group_max;
      }
    }
  }

  __device__ float row_max(const Row& row) const {
    float own = -infinity();
    for (u32 i = lane_index(); i < row.chunks(); i += WARP) {
      own = max_or_nan(own, partials[i].row_max);
    }
    return warp_max(own);
  }

  __device__ u64 chunk_mass(const Row& row, u32 i) const {
    return i < row.chunks() ? to_mass(partials[i].row_sum * row.share(partials[i].row_max)) : 0;
  }
};
