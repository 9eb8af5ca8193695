// The tensors in shared memory, in stages that hold two tensors of a block tile. They are loaded
// tile by tile, one iteration ahead.
//
// - Queries: a circular buffer of ROW_BAND + 1 stages, with Q, dO and each tile's `Statistics`.
// - Keys: if the block WALKS, a circular buffer of three stages with K and V.
//   Else one stage, with K of this iteration and of the next.
// - Own: one stage with O, lse and dlse, and unless the block WALKS with V.
//   Only the lane that loads them reads them.
#pragma once
#include "fragments.cuh"

// Of a tile's queries, by line and place.
struct Statistics {
  float4 lse[4], delta[4], log2_lse[4];
};

// Up to this lse, one FMA gives a probability's exponent to within 2^-14.
constexpr float ORDINARY_LSE = 256;

struct Stages {
  const Tensors& tensors;
  const Arguments& arguments;
  const WarpTile& tile;
  const Fragments fragments;
  u32 oldest = 0;   // the stage of the first queries of the band
  u32 current = 0;  // where this iteration's keys lie among all

  __device__ u32 queries(int row) const {
    return wrapped(oldest + row * arguments.stage_bytes, (ROW_BAND + 1) * arguments.stage_bytes);
  }

  // So many iterations ahead. In the circular buffer, 2 ahead is 1 ago.
  __device__ u32 keys(int ahead = 0) const {
    const u32 step = WALKS ? arguments.stage_bytes : TENSOR_BYTES;
    return arguments.keys_start + wrapped(current + ahead * step, (WALKS ? 3 : 2) * step);
  }

  __device__ u32 values(int ahead = 0) const {
    return WALKS ? keys(ahead) + TENSOR_BYTES : arguments.own_start;
  }

  __device__ void advance() { oldest = queries(1), current = keys(1) - arguments.keys_start; }

  // This warp's tile of the tensor that starts at `stage`.
  __device__ OwnTile read(u32 stage) const { return fragments.read(stage + tile.offset); }

  // Tokens off the grid are zeros.
  __device__ void prefetch(const Step& next_keys, const Step& next_queries) {
    const u32 stage = queries(ROW_BAND);
    copy<D>(stage, next_queries, next_queries.q, tensors.q, arguments.q);
    copy<DV>(stage + TENSOR_BYTES, next_queries, next_queries.grad, tensors.grad, arguments.grad);
    copy<DV>(arguments.own_start + TENSOR_BYTES, next_queries, next_queries.out, tensors.out,
             arguments.out);
    copy<D>(keys(1), next_keys, next_keys.k, tensors.k, arguments.k);
    copy<DV>(values(1), next_keys, next_keys.v, tensors.v, arguments.v);
    const int r = quad_lane() % 2;
    const auto scalar = [&](u32 target, u32 first, const char* tensor, const Strides& strides) {
      cp_async_if<4>(true, shared_address(shared_memory) + target,
                     element<float>(tensor, tile.token_offset(first, strides, r)),
                     tile.exists(next_queries, r));
    };
    scalar(scalars(), next_queries.lse, tensors.lse, arguments.lse);
    if constexpr (LSE_GRADIENT) {
      scalar(scalars() + 4, next_queries.grad_lse, tensors.grad_lse, arguments.grad_lse);
    }
    cp_async_commit();
  }

  // Waits for the prefetch, and stores its queries' statistics, with delta = dO . O - dlse. A query
  // without keys gets an lse that makes every probability 0. Tells whether this lane's is huge.
  __device__ bool store_statistics() const {
    cp_async_wait<0>();
    const u32 stage = queries(ROW_BAND);
    float dots[2];
    row_dots(dots, read(stage + TENSOR_BYTES), read(arguments.own_start + TENSOR_BYTES),
             [](float (&)[2][4]) {});
    const int r = quad_lane() % 2, is_delta = quad_lane() / 2;
    const float* loaded = reinterpret_cast<const float*>(shared_memory + scalars());
    const float lse = loaded[0], grad_lse = LSE_GRADIENT ? loaded[1] : 0;
    const bool has_keys = lse != -infinity();
    const float delta = (r ? dots[1] : dots[0]) - (has_keys ? grad_lse : 0);
    auto& statistics =
        *reinterpret_cast<Statistics*>(shared_memory + stage + tile.offset + SCALARS);
    const int query = quad_index() / 2 * 4 + 2 * r + quad_index() % 2;
    const float guarded = has_keys ? lse : infinity();
    (&statistics.lse->x)[16 * is_delta + query] = is_delta ? delta : guarded;
    if (!is_delta) (&statistics.log2_lse->x)[query] = guarded * float(LOG2_E);
    return has_keys && fabsf(lse) > ORDINARY_LSE;
  }

  // A gradient passes through this warp's tile of a `stage` that is no longer needed, so that each
  // lane stores 16 adjacent bytes.
  template <int DIM>
  __device__ void write(const Rounded& sums, u32 stage, const Step& step, u32 first, char* target,
                        const Strides& strides) const {
    fragments.write(sums, stage + tile.offset);
    __syncwarp();
    const OwnTile own = read(stage);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 offset =
          tile.token_offset(first, strides, r, Channels<DIM>::offset_of(quad_lane()));
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        Channels<DIM>::write(tile.exists(step, r), target, offset, quad_lane(), i * QUAD_BYTES,
                             own.chunks[r][i]);
      }
    }
    __syncwarp();
  }

 private:
  // Where this lane has the lse and dlse of a token: odd lanes have their second one's.
  __device__ u32 scalars() const {
    return arguments.own_start + tile.offset + SCALARS + lane_index() * 8;
  }

  template <int DIM>
  __device__ void copy(u32 stage, const Step& step, u32 first, const char* tensor,
                       const Strides& strides) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 offset =
          tile.token_offset(first, strides, r, Channels<DIM>::offset_of(quad_lane()));
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        Channels<DIM>::copy(true, fragments.direct + stage + tile.offset + Fragments::step(r, i),
                            tensor, strides, offset, quad_lane(), i * QUAD_BYTES,
                            tile.exists(step, r));
      }
    }
  }
};
