// How the producer keeps hidden keys out of the products. Their weights are zero, but that does not
// cancel a NaN, so their rows may have to be cleared.
#pragma once
#include "loads.cuh"
#include "masks.cuh"

// Those that these `lanes` of the warp locate. 8 lanes take a row. A loop over the set bits
// measured slower.
template <int DIM>
__device__ void clear_rows(Tile<TILE_N>& tile, u32 lanes) {
  const u32 first = lane_index() / 8 * 8;
  char* start = tile.boxes[0] + located_row(first) * SWIZZLE_BYTES + lane_index() % 8 * 16;
#pragma unroll
  for (int i = 0; i < 8 * boxes_of(DIM); ++i) {
    const int step = (i % 8 / 2 * 8 + i % 2) * SWIZZLE_BYTES + i / 8 * tile.BOX_BYTES;
    if (lanes >> first >> i % 8 & 1) *reinterpret_cast<uint4*>(start + step) = {};
  }
}

// What the producer keeps of `key_mask` in shared memory, by stage.
struct MaskStorage {
  ShownKeys shown[HIDES_KEYS ? STAGES : 1];
  Mbarrier arrived[HIDES_KEYS ? STAGES : 1];  // see `HaloLoader`

  // One thread calls this, before a barrier.
  __device__ void init() {
    for (int i = 0; i < STAGES * HIDES_KEYS; ++i) arrived[i].init(1);
  }
};

// It can also clear the rows of hidden keys, once TMA has brought them. Such a stage reports on a
// barrier of its own, and is handed on only after the next stage's loads have started. The rows
// have DIM channels, and are those of a stage's first tile.
template <int DIM>
struct HaloLoader : Loader<STAGES> {
  static_assert(!HIDES_KEYS || STAGES > 2,
                "a consumer may hold one stage while it waits for the next");

  __device__ HaloLoader(PerThreadPipeline<STAGES>& pipeline, MaskStorage& masks, bool must_clear)
      : Loader(pipeline), masks(masks), clears(HIDES_KEYS && USES_TMA && must_clear) {}

  template <int... DIMS>
  __device__ void begin_with_hidden(u32 tokens, u32 issuing_warp = 0) {
    if (!clears) return begin<DIMS...>(tokens, issuing_warp);
    begin<>(0, issuing_warp);
    barrier = &masks.arrived[state.stage];
    if (issues_tma) barrier->arrive_expect_tx(tma_bytes<DIMS...>(tokens));
  }

  // `is_hidden` is of this lane's `located_row`.
  __device__ void commit_with_hidden(Tile<TILE_N>& tile, bool is_hidden) {
    if (!clears) return commit();
    flush();
    waiting = &tile, waiting_stage = state.stage;
    hidden_lanes = __ballot_sync(FULL_MASK, is_hidden);
    state.advance();
  }

  // Hands on the stage that waits, if any. This must precede any wait that depends on it.
  __device__ void flush() {
    if (!clears || !waiting) return;
    masks.arrived[waiting_stage].wait(phases >> waiting_stage & 1);
    phases ^= 1 << waiting_stage;
    clear_rows<DIM>(*waiting, hidden_lanes);
    fence_proxy_async();
    pipeline.full[waiting_stage].arrive();
    waiting = nullptr;
  }

 private:
  MaskStorage& masks;
  const bool clears;
  Tile<TILE_N>* waiting = nullptr;
  u32 waiting_stage = 0, phases = 0;  // the latter has a bit for each `arrived` barrier
  u32 hidden_lanes = 0;
};
