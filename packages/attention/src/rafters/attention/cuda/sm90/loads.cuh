// How the producer warpgroup fills a tile.
//
// TMA is the rule. It cannot read rows that are aligned to only 8 bytes, so all threads copy those
// by `cp.async`.
#pragma once
#include <rafters/pipeline.cuh>

#include "halo_token.cuh"
#include "row.cuh"
#include "tiles.cuh"

// A tensor that is read in tiles.
struct Source {
  const char* tensor;
  const Strides& strides;
  const TensorMap& map;

  __device__ const char* at(i64 offset, bool exists) const {
    return exists ? tensor + offset * ACCESS_BYTES : nullptr;
  }
};

// Each lane brings the start of its `located_row` in global memory, or null for zeros.
template <int DIM, int ROWS>
__device__ void copy_rows(Tile<ROWS>& target, const char* row_start, u32 tokens) {
  constexpr int BYTES = k_steps(DIM) * WGMMA_K_BYTES;
  constexpr int LANES = (BYTES > 64 ? SWIZZLE_BYTES : BYTES) / ACCESS_BYTES;
  const u32 byte = lane_index() % LANES * ACCESS_BYTES;
#pragma unroll 4
  for (int first = 0; first < ROWS / 4; first += WARP / LANES) {
    const u32 lane = first + lane_index() / LANES, row = located_row(lane);
    const u64 start = __shfl_sync(FULL_MASK, reinterpret_cast<u64>(row_start), lane);
    const u32 address = shared_address(target.boxes) + swizzled(row, byte / 16) + byte % 16;
#pragma unroll
    for (int box = 0; box < boxes_of(DIM); ++box) {
      const u32 at = byte + box * SWIZZLE_BYTES;
      cp_async_if<ACCESS_BYTES>((row < tokens) & (at < BYTES), address + box * target.BOX_BYTES,
                                reinterpret_cast<const char*>(start) + at,
                                (start != 0) & (at < DIM * sizeof(T)));
    }
  }
}

// A single box ends with its last k-step. Its rows still lie SWIZZLE_BYTES apart.
__device__ constexpr int tma_row_bytes(int dim) {
  return dim < BOX_CHANNELS ? k_steps(dim) * WGMMA_K_BYTES : boxes_of(dim) * SWIZZLE_BYTES;
}

// Fills the stages of a pipeline. All producer threads make the same calls: `begin`, the loads and
// any writes of their own, and `commit`.
template <int STAGES>
struct Loader {
  PerThreadPipeline<STAGES>& pipeline;
  PipelineState<STAGES> state = {};

  __device__ explicit Loader(PerThreadPipeline<STAGES>& pipeline) : pipeline(pipeline) {}

  // Waits for an empty stage, which is to get so many tokens of these head dims.
  template <int... DIMS>
  __device__ void begin(u32 tokens, u32 issuing_warp = 0) {
    pipeline.producer_wait(state);
    barrier = &pipeline.full[state.stage], issues_tma = threadIdx.x == issuing_warp * WARP;
    if (issues_tma) barrier->arrive_expect_tx(tma_bytes<DIMS...>(tokens));
  }

  template <int DIM>
  __device__ void load_own(Tile<TILE_M>& target, const WorkTile& work, const Source& source) {
    if constexpr (!USES_TMA) {
      const Row row(located_row(), work);
      copy_rows<DIM>(target, source.at(row.offset(source.strides, work), row.exists),
                     work.geometry.own);
    } else if (issues_tma) {
      int corner[RANK];
#pragma unroll
      for (int a = 0; a < RANK; ++a) corner[a] = OWNS_EXTRA ? work.first_extra : work.own_corner(a);
      target.load<DIM, OWNS_EXTRA ? 1 : RANK>(source.map, work.offset(source.strides, work.head),
                                              corner, barrier);
    }
  }

  // Of the grid's tensor, or of its extra keys. Only `cp.async` heeds `is_shown`.
  template <int DIM>
  __device__ void load_halo(Tile<TILE_N>& target, const HaloToken& token, bool is_shown,
                            const Source& source, const Source& extra) {
    const auto& [tile, work, position, exists] = token;
    const bool is_extra = HAS_EXTRA && tile.is_extra;
    if constexpr (!USES_TMA) {
      const char* start = is_extra ? extra.at(token.offset(extra.strides), is_shown)
                                   : source.at(token.offset(source.strides), is_shown);
      copy_rows<DIM>(target, start, work.geometry.halo);
    } else if (issues_tma && is_extra) {
      target.load<DIM, 1>(extra.map, work.offset(extra.strides, tile.head, false), tile.corner,
                          barrier);
    } else if (issues_tma) {
      int corner[RANK];
#pragma unroll
      for (int a = 0; a < RANK; ++a) corner[a] = work.grid_corner(tile, a);
      target.load<DIM, RANK>(source.map, work.offset(source.strides, tile.head), corner, barrier);
    }
  }

  __device__ void commit() {
    if (!USES_TMA) barrier->expect_cp_async();
    pipeline.producer_commit(state);
    state.advance();
  }

 protected:
  bool issues_tma;
  Mbarrier* barrier;  // on which the loads report

  template <int... DIMS>
  __device__ static u32 tma_bytes(u32 tokens) {
    return USES_TMA * tokens * (tma_row_bytes(DIMS) + ... + 0);
  }
};

// Before the producer exits.
__device__ inline void finish_copies() {
  if constexpr (!USES_TMA) cp_async_commit(), cp_async_wait<0>();
}

// A consumer calls this after its wait for a stage, as `wgmma` reads through the async proxy.
__device__ inline void fence_copies() {
  if constexpr (!USES_TMA) fence_proxy_async();
}
