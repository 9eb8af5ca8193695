// The gradient of the relative position bias, summed in a fixed order.
//
// Pairs of tiles at the same distance map their scores to the same entries. So one warp adds up the
// dS of all pairs on a diagonal of the band, element by element, and entries matter only at the
// end.
#pragma once
#include "../bias.cuh"
#include "stages.cuh"

struct DiagonalSums {
  // Of a tile of keys: the diagonals on which it has a dS, as a bit for each along each axis, and
  // where the dS on the band's first diagonal would lie.
  struct alignas(8) Published {
    u32 diagonals, first_ds;
  };

  const WarpTile& tile;
  const Arguments& arguments;
  // Lane i knows the i-th diagonal of this warp: its bits, and the bytes from the first one's dS.
  u32 bits = 0, distance = 0;

  __device__ explicit DiagonalSums(const WarpTile& tile) : tile(tile), arguments(tile.arguments) {
    u32 digits = tile.index + lane_index() * tile_count(), first_bit = 0;
    each_axis([&](int a) {
      const int digit = pop_digit(digits, arguments.band[a]);
      bits |= 1 << (first_bit + digit), first_bit += arguments.band[a];
      distance += digit * arguments.query_step[a];
    });
  }

  // By the whole block, before a barrier.
  __device__ void clear() const {
    for (int i = threadIdx.x; i < 2 * count() * WARP + 1; i += blockDim.x) sums(0)[i] = {};
  }

  // Into one of two buffers, before the barrier that follows the stores of dS.
  __device__ void publish(int buffer, const Pairs& pairs, bool is_owned) const {
    Published mine = {};
    int first_bit = 0;
    each_axis([&](int a) {
      const int first = WALKS && a == ROWS ? 0 : tile.place[a] - arguments.behind[a];
      const Range queries = pairs.queries[a];
      mine.diagonals |= bits_of({queries.first - first, max(queries.end - first, 0)}) << first_bit;
      mine.first_ds += tile.ds_offset(a, tile.place[a], first), first_bit += arguments.band[a];
    });
    if (lane_index() == 0)
      published(buffer)[tile.index] = {is_owned * mine.diagonals, mine.first_ds};
  }

  // A product with the identity converts and adds in one instruction. BATCH pairs overlap their
  // latencies. For a missing one, `bfind` gives the last lane, which points to zeros.
  __device__ void add(int buffer, u32 ds_start) const {
    constexpr int BATCH = 2;
    const bool is_tile = lane_index() < tile_count();
    const Published keys = is_tile ? published(buffer)[lane_index()] : Published{};
    const u32 zeros = arguments.drpb_start + count() * 2 * DS_BYTES;
    const int k = quad_index() - 2 * quad_lane();
    const float ones[2] = {float(k == 0), float(k == 1)};
    Chunk identity = {
        {pair(ones), blockIdx.y, blockIdx.z, pair(ones) | blockIdx.y}};  // opaque zeros
#pragma unroll 1
    for (int i = 0, diagonal = tile.index; diagonal < count(); ++i, diagonal += tile_count()) {
      const u32 first = ds_start + keys.first_ds + __shfl_sync(FULL_MASK, distance, i);
      const u32 offset = is_tile ? first : zeros;
      u32 tiles = __ballot_sync(FULL_MASK, !(__shfl_sync(FULL_MASK, bits, i) & ~keys.diagonals));
      if (!tiles) continue;
      float part[2][4] = {};
      const float4 before[2] = {sums(diagonal)[lane_index()], sums(diagonal)[WARP + lane_index()]};
#pragma unroll 1
      do {
        u32 ds[BATCH][4];
#pragma unroll
        for (auto& words : ds) {
          const u32 lane = bfind(tiles);
          tiles &= ~(1u << lane % WARP);
          const u32 address = ds_address(__shfl_sync(FULL_MASK, offset, lane));
          ldmatrix(words, min(address, shared_address(shared_memory) + zeros));
        }
#pragma unroll
        for (const auto& words : ds) {
          mma_sync<T>(part[0], identity.words, words[0], words[1]);
          mma_sync<T>(part[1], identity.words, words[2], words[3]);
        }
      } while (tiles);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const float4 sum = before[n];
        sums(diagonal)[n * WARP + lane_index()] = {sum.x + part[n][0], sum.y + part[n][1],
                                                   sum.z + part[n][2], sum.w + part[n][3]};
      }
    }
  }

  // By the whole block, at its end. Each key of a tile meets an entry's query on one diagonal.
  __device__ void write_part(const Tensors& tensors) const {
    __syncthreads();
    float* part = reinterpret_cast<float*>(tensors.drpb_parts) + u64(blockIdx.x) * Bias::ENTRIES;
    for (int entry = threadIdx.x; entry < Bias::ENTRIES; entry += blockDim.x) {
      float sum = 0;
#pragma unroll 4
      for (int key = 0; key < 16; ++key) sum += term(entry, key / 4, key % 4);
      part[entry] = sum;
    }
  }

 private:
  __device__ int count() const {
    return arguments.band[ROWS] * arguments.band[MIDDLE] * arguments.band[COLUMNS];
  }

  // As the accumulators of two n-tiles of keys. After the last diagonal's lie 16 bytes of zeros.
  __device__ float4* sums(int diagonal) const {
    return reinterpret_cast<float4*>(shared_memory + arguments.drpb_start) + diagonal * 2 * WARP;
  }

  __device__ Published* published(int buffer) const {
    return reinterpret_cast<Published*>(shared_memory + arguments.pairs_start) +
           buffer * tile_count();
  }

  __device__ float term(u32 entry, int key_j, int key_t) const {
    int diagonal = 0, radix = 1, query_j = 0, query_t = 0;
    bool is_in_band = true;
    each_axis([&](int a) {
      const int side = side_of(a), size = SIZE[a];
      const int to_key = pop_digit(entry, 2 * size - 1) - (size - 1);
      const u32 query = arguments.behind[a] * side + position_in_tile(a, key_j, key_t) - to_key;
      is_in_band &= query / side < arguments.band[a];
      diagonal += query / side * radix, radix *= arguments.band[a];
      if (a == LANE_AXIS) query_j = query % 4, query_t += query % side / 4;
      if (a != LANE_AXIS) query_t += query % side * (a == MIDDLE ? side_of(COLUMNS) : 1);
    });
    if (!is_in_band) return 0;
    const int lane = 4 * (2 * query_t + query_j % 2) + key_t;
    const float4* four = sums(diagonal) + key_j / 2 * WARP + lane;
    return reinterpret_cast<const float*>(four)[query_j / 2 * 2 + key_j % 2];
  }
};
