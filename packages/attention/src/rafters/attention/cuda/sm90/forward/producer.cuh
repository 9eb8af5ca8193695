// The producer warpgroup, which alone knows the geometry. It loads the tiles, and each thread
// writes one query's mask and output offsets for the consumers.
#pragma once
#include "../scheduler.cuh"
#include "arguments.cuh"
#include "storage.cuh"

struct Producer {
  const Tensors& tensors;
  const Arguments& arguments;
  Source q, k, v, extra_k, extra_v;
  SharedStorage& smem;
  const Geometry& geometry = arguments.geometry;
  const u32 place = place_in_halo_tile(geometry);
  Loader<QUERY_STAGES> q_loader{smem.q_pipeline};
  HaloLoader<DV> kv_loader{smem.kv_pipeline, smem.key_mask, has_hidden_nan()};

  __device__ void run() {
    for (u32 index = blockIdx.x; index < geometry.work_tiles;
         index = next_work_tile(index, tensors.tile_counter, smem.next_tile)) {
      const WorkTile work(index, geometry);
      if (work.exists()) load_work_tile(work);
    }
    kv_loader.flush();
    q_loader.begin<>(0);
    if (threadIdx.x == 0) smem.steps[q_loader.state.stage] = 0;
    q_loader.commit();
    finish_copies();
  }

 private:
  __device__ bool has_hidden_nan() const {
    if (!MASKED || !USES_TMA) return false;
    const uint4 flags = tensors.hidden_flags[lane_index()];
    return __any_sync(FULL_MASK, flags.x | flags.y | flags.z | flags.w);
  }

  // Loads in the order of use: values come one tile behind keys.
  __device__ void load_work_tile(const WorkTile& work) {
    const Row row(threadIdx.x, work);
    const OutputOffsets output = {row.exists ? row.offset(arguments.out, work) : -1,
                                  row.offset(arguments.lse, work)};
    const Window window(row, work);
    HaloTile tile = work.first_tile();
    bool is_shown = load_keys(tile, work, window);
    load_queries(work, output);
#pragma unroll 1
    for (int left = work.steps - 1; left >= 0; --left) {
      const HaloTile next = work.next_tile<true>(tile);
      const bool next_is_shown = left > 0 && load_keys(next, work, window);
      load_values(tile, work, is_shown);
      tile = next, is_shown = next_is_shown;
    }
  }

  __device__ void load_queries(const WorkTile& work, OutputOffsets output) {
    const auto [stage, phase] = q_loader.state;
    q_loader.begin<D>(geometry.own);
    q_loader.load_own<D>(smem.queries[stage], work, q);
    if (threadIdx.x == 0) smem.steps[stage] = work.steps;
    smem.outputs[phase][stage][threadIdx.x] = output;
    q_loader.commit();
  }

  // Tells whether this lane's `HaloToken` is shown.
  __device__ bool load_keys(const HaloTile& tile, const WorkTile& work, const Window& window) {
    const u32 stage = kv_loader.state.stage;
    const HaloToken token(tile, work, place);
    const u32 is_shown = token.read_mask(tensors.mask, arguments.mask);
    kv_loader.begin<D>(geometry.halo);
    kv_loader.load_halo<D>(smem.stages[stage], token, token.exists, k, extra_k);
    smem.masks[stage][threadIdx.x] = row_mask(window, tile, smem.suffix_masks, work);
    if (HIDES_KEYS) smem.key_mask.shown[stage].set(is_shown);
    smem.bias.set(stage, tile, work, arguments.rpb);
    kv_loader.commit();
    kv_loader.flush();
    return is_shown;
  }

  // Values are needed sooner after their stage is free than keys are. The warp that has just issued
  // the keys is the last to get here, so another issues them.
  __device__ void load_values(const HaloTile& tile, const WorkTile& work, bool is_shown) {
    const HaloToken token(tile, work, place);
    Tile<TILE_N>& target = smem.stages[kv_loader.state.stage];
    kv_loader.begin_with_hidden<DV>(geometry.halo, 1);
    kv_loader.load_halo<DV>(target, token, is_shown, v, extra_v);
    // A hidden key's scores are replaced, but its value is multiplied.
    kv_loader.commit_with_hidden(target, !is_shown && located_row() < geometry.halo);
  }
};
