// The producer warpgroup, which alone knows the geometry. One thread issues the TMA loads, and each
// thread writes one query's mask and output offsets for the consumers.
#pragma once
#include "masks.cuh"

static_assert(TILE_M == WARPGROUP);
constexpr u32 PRODUCER_BARRIER = CONSUMERS + 1;  // each consumer has one of its own

struct Producer {
  const Arguments& arguments;
  Maps maps;
  u32* tile_counter;
  SharedStorage& smem;
  QPipeline::State q_state = {};
  KvPipeline::State kv_state = {};

  __device__ void run() {
    for (u32 index = blockIdx.x; index < arguments.work_tiles; index = next_index(index)) {
      const WorkTile work(index, arguments);
      if (work.exists()) load_work_tile(work);
    }
    smem.q_pipeline.producer_wait(q_state);
    if (issues_tma()) smem.steps[q_state.stage] = 0, smem.q_pipeline.producer_acquire(q_state, 0);
    smem.q_pipeline.producer_commit(q_state);
  }

 private:
  __device__ bool issues_tma() const { return threadIdx.x == 0; }

  // The tile scheduler. Work tiles at a border are shorter, and the counter evens that out. It also
  // keeps the tiles that run at once close together, so that L2 holds their keys.
  __device__ u32 next_index(u32 index) {
    if (!tile_counter) return index + gridDim.x;
    bar_sync<WARPGROUP>(PRODUCER_BARRIER);
    if (issues_tma()) smem.next_tile = atom_inc_global(tile_counter);
    bar_sync<WARPGROUP>(PRODUCER_BARRIER);
    return gridDim.x + warp_uniform(smem.next_tile);
  }

  // Loads in the order of use: values come one tile behind keys.
  __device__ void load_work_tile(const WorkTile& work) {
    const Row row(threadIdx.x, work);
    KeyTile tile = work.first_tile();
    load_keys(tile, work, row);
    load_queries(work, row);
#pragma unroll 1
    for (int left = work.steps - 1; left >= 0; --left) {
      const KeyTile next = work.next_tile(tile);
      if (left > 0) load_keys(next, work, row);
      begin_stage(tile, work, maps.v, arguments.v, maps.extra_v, arguments.extra_v);
      end_stage();
      tile = next;
    }
  }

  __device__ void load_queries(const WorkTile& work, const Row& row) {
    smem.q_pipeline.producer_wait(q_state);
    if (issues_tma()) {
      int corner[RANK];
#pragma unroll
      for (int a = 0; a < RANK; ++a) corner[a] = work.query_corner(a);
      Mbarrier* barrier =
          smem.q_pipeline.producer_acquire(q_state, arguments.queries * D * sizeof(T));
      load_boxes<RANK>(smem.queries[q_state.stage], maps.q, work.offset(arguments.q, work.head),
                       corner, work.batch, barrier);
      smem.steps[q_state.stage] = work.steps;
    }
    smem.outputs[q_state.phase][q_state.stage][threadIdx.x] = row.output;
    smem.q_pipeline.producer_commit(q_state);
    q_state.advance();
  }

  __device__ void load_keys(const KeyTile& tile, const WorkTile& work, const Row& row) {
    begin_stage(tile, work, maps.k, arguments.k, maps.extra_k, arguments.extra_k);
    smem.masks[kv_state.stage][threadIdx.x] = row.mask(tile, smem, arguments);
    end_stage();
  }

  __device__ void begin_stage(const KeyTile& tile, const WorkTile& work, const TensorMap& map,
                              const Offsets& offsets, const TensorMap& extra_map,
                              const Offsets& extra_offsets) {
    smem.kv_pipeline.producer_wait(kv_state);
    if (!issues_tma()) return;
    Mbarrier* barrier = smem.kv_pipeline.producer_acquire(kv_state, arguments.keys * D * sizeof(T));
    auto& stage = smem.stages[kv_state.stage];
    if (HAS_EXTRA && tile.is_extra) {
      load_boxes<1>(stage, extra_map, work.key_head * extra_offsets.head, tile.corner, work.batch,
                    barrier);
    } else {
      load_boxes<RANK>(stage, map, work.offset(offsets, work.key_head), tile.corner, work.batch,
                       barrier);
    }
  }

  __device__ void end_stage() {
    smem.kv_pipeline.producer_commit(kv_state);
    kv_state.advance();
  }

  template <int AXES, int BYTES>
  __device__ static void load_boxes(char (&boxes)[BOXES][BYTES], const TensorMap& map, int offset,
                                    const int* corner, int batch, Mbarrier* barrier) {
    int coords[5] = {offset, 0, 0, 0, batch};
#pragma unroll
    for (int a = 0; a < AXES; ++a) coords[AXES - a] = corner[a];
#pragma unroll
    for (int i = 0; i < BOXES; ++i, coords[0] += SWIZZLE_BYTES / sizeof(T)) {
      tma_load(shared_address(boxes[i]), map, coords, barrier);
    }
  }
};
