// The producer warpgroup, which alone knows the geometry. One thread issues the TMA loads, and each
// thread writes one query's mask and output offsets for the consumers.
#pragma once
#include "../scheduler.cuh"
#include "arguments.cuh"
#include "storage.cuh"

struct Producer {
  const Arguments& arguments;
  Maps maps;
  u32* tile_counter;
  SharedStorage& smem;
  const Geometry& geometry = arguments.geometry;
  QPipeline::State q_state = {};
  KvPipeline::State kv_state = {};

  __device__ void run() {
    for (u32 index = blockIdx.x; index < geometry.work_tiles;
         index = next_work_tile(index, tile_counter, smem.next_tile)) {
      const WorkTile work(index, geometry);
      if (work.exists()) load_work_tile(work);
    }
    smem.q_pipeline.producer_wait(q_state);
    if (issues_tma()) smem.steps[q_state.stage] = 0, smem.q_pipeline.producer_acquire(q_state, 0);
    smem.q_pipeline.producer_commit(q_state);
  }

 private:
  __device__ bool issues_tma() const { return threadIdx.x == 0; }

  // Loads in the order of use: values come one tile behind keys.
  __device__ void load_work_tile(const WorkTile& work) {
    const Row row(threadIdx.x, work);
    const OutputOffsets output = {row.exists ? row.offset(arguments.out, work) : -1,
                                  row.offset(arguments.lse, work)};
    const Window window(row, work);
    HaloTile tile = work.first_tile();
    load_keys(tile, work, window);
    load_queries(work, output);
#pragma unroll 1
    for (int left = work.steps - 1; left >= 0; --left) {
      const HaloTile next = work.next_tile<true>(tile);
      if (left > 0) load_keys(next, work, window);
      begin_stage(tile, work, maps.v, arguments.v, maps.extra_v, arguments.extra_v);
      end_stage();
      tile = next;
    }
  }

  __device__ void load_queries(const WorkTile& work, OutputOffsets output) {
    smem.q_pipeline.producer_wait(q_state);
    if (issues_tma()) {
      Mbarrier* barrier = smem.q_pipeline.producer_acquire(q_state, geometry.own * D * sizeof(T));
      load_own_tile(smem.queries[q_state.stage], work, maps.q, arguments.q, barrier);
      smem.steps[q_state.stage] = work.steps;
    }
    smem.outputs[q_state.phase][q_state.stage][threadIdx.x] = output;
    smem.q_pipeline.producer_commit(q_state);
    q_state.advance();
  }

  __device__ void load_keys(const HaloTile& tile, const WorkTile& work, const Window& window) {
    begin_stage(tile, work, maps.k, arguments.k, maps.extra_k, arguments.extra_k);
    smem.masks[kv_state.stage][threadIdx.x] = row_mask(window, tile, smem.suffix_masks, work);
    end_stage();
  }

  __device__ void begin_stage(const HaloTile& tile, const WorkTile& work, const TensorMap& map,
                              const Offsets& offsets, const TensorMap& extra_map,
                              const Offsets& extra_offsets) {
    smem.kv_pipeline.producer_wait(kv_state);
    if (!issues_tma()) return;
    Mbarrier* barrier = smem.kv_pipeline.producer_acquire(kv_state, geometry.halo * D * sizeof(T));
    load_halo_tile(smem.stages[kv_state.stage], tile, work, map, offsets, extra_map, extra_offsets,
                   barrier);
  }

  __device__ void end_stage() {
    smem.kv_pipeline.producer_commit(kv_state);
    kv_state.advance();
  }
};
