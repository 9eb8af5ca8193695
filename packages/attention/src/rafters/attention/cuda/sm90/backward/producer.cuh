// The producer warpgroup, which alone knows the geometry. One thread issues the TMA loads. Each
// thread writes one own token's mask and offsets, and one halo query's statistics.
#pragma once
#include "../scheduler.cuh"
#include "storage.cuh"

struct Producer {
  const Tensors& tensors;
  const Arguments& arguments;
  Maps maps;
  SharedStorage& smem;
  const Geometry& geometry = arguments.geometry;
  OwnPipeline::State own_state = {};
  HaloPipeline::State halo_state = {};
  u32 held_out = 0;  // a bit for each stage whose spare rows the output has overwritten

  __device__ void run() {
    for (u32 index = blockIdx.x; index < geometry.work_tiles;
         index = next_work_tile(index, tile_counter(), smem.next_tile)) {
      const WorkTile work(index, geometry);
      if (work.exists()) load_work_tile(work);
    }
    smem.own_pipeline.producer_wait(own_state);
    if (issues_tma()) smem.steps = 0, smem.own_pipeline.producer_acquire(own_state, 0);
    smem.own_pipeline.producer_commit(own_state);
  }

 private:
  __device__ bool issues_tma() const { return threadIdx.x == 0; }

  __device__ u32* tile_counter() const {
    return tensors.tile_counters ? tensors.tile_counters + OWNS_KEYS : nullptr;
  }

  // The consumers' halves of the own tile lie one after the other on the outermost axis, so each
  // skips halo tiles at one end of it. That axis runs fastest, which spreads the skips evenly.
  __device__ void load_work_tile(const WorkTile& work) {
    const Row row(threadIdx.x, work);
    if (!OWNS_KEYS) load_out(work);
    load_own(work, row);
    const Window window(row, work);
    HaloTile tile = work.first_tile();
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, tile = work.next_tile<false>(tile)) {
      load_halo(tile, work, window);
    }
  }

  __device__ void load_own(const WorkTile& work, const Row& row) {
    const Query query = OWNS_KEYS ? Query{} : query_of(work, row);
    smem.own_pipeline.producer_wait(own_state);
    if (issues_tma()) {
      const u32 bytes = 2 * geometry.own * D * sizeof(T);
      Mbarrier* barrier = smem.own_pipeline.producer_acquire(own_state, bytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_own_tile(smem.own[i], work, *maps.own[i], arguments.own[i], barrier);
      }
      smem.steps = work.steps;
    }
#pragma unroll
    for (int i = 0; i < GRADIENTS; ++i) {
      smem.offsets[own_state.phase][i][threadIdx.x] =
          row.exists ? row.offset(arguments.gradients[i], work) : -1;
    }
    if (!OWNS_KEYS) smem.queries[threadIdx.x] = query;
    smem.own_pipeline.producer_commit(own_state);
    own_state.advance();
  }

  // A query whose logits are all -inf has no weights, and passes no gradient on.
  __device__ Query query_of(const WorkTile& work, const Row& row) const {
    if (!row.exists) return {0, 0, -1};
    Query query = {tensors.lse[row.offset(arguments.lse, work)], 0,
                   int(row.offset(arguments.statistics, work))};
    if (tensors.grad_lse) query.grad_lse = tensors.grad_lse[row.offset(arguments.grad_lse, work)];
    if (query.lse == -infinity()) query.lse = query.grad_lse = 0;
    return query;
  }

  __device__ void load_out(const WorkTile& work) {
    smem.halo_pipeline.producer_wait(halo_state);
    if (issues_tma()) {
      const u32 bytes = geometry.own * D * sizeof(T);
      Mbarrier* barrier = smem.halo_pipeline.producer_acquire(halo_state, bytes);
      load_own_tile(smem.stages[halo_state.stage].out, work, *maps.out, arguments.out, barrier);
    }
    if (geometry.halo < TILE_N) held_out |= 1 << halo_state.stage;
    smem.halo_pipeline.producer_commit(halo_state);
    halo_state.advance();
  }

  __device__ void load_halo(const HaloTile& tile, const WorkTile& work, const Window& window) {
    const u32 stage = halo_state.stage;
    const Statistics statistics = OWNS_KEYS ? statistics_of(tile, work) : Statistics{};
    smem.halo_pipeline.producer_wait(halo_state);
    if (issues_tma()) {
      const u32 bytes = 2 * geometry.halo * D * sizeof(T);
      Mbarrier* barrier = smem.halo_pipeline.producer_acquire(halo_state, bytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_halo_tile(smem.stages[stage].halo[i], tile, work, *maps.halo[i], arguments.halo[i],
                       *maps.extra[i], arguments.extra[i], barrier);
      }
    }
    if (!OWNS_KEYS && held_out >> stage & 1) {
      for (auto& halo : smem.stages[stage].halo) halo.clear_spare_rows(geometry.halo, WARPGROUP);
      fence_proxy_async();
      held_out ^= 1 << stage;
    }
    const RowMask mask = row_mask(window, tile, smem.suffix_masks, work);
    smem.masks[stage][threadIdx.x] = mask;
    const Bits* bits = mask.lanes;
    u32 flags = (bits[0] | bits[1] | bits[2] | bits[3] ? MEETS_SOME : 0) |
                ((bits[0] & bits[1] & bits[2] & bits[3]) != ALL_BITS ? HIDES_SOME : 0);
    if (OWNS_KEYS && threadIdx.x < TILE_N) {
      HaloStatistics& columns = smem.statistics[stage];
      const SplitLse lse(statistics.lse, arguments.scale);
      columns.unfolded_lse[threadIdx.x] = lse.unfolded;
      columns.exp_offset[threadIdx.x] = lse.exp_offset;
      columns.minus_delta[threadIdx.x] = exact_terms(-statistics.delta);
      fence_proxy_async();
      if (!lse.is_folded) flags |= HAS_UNFOLDED_LSE;
    }
    flags = __reduce_or_sync(FULL_MASK, flags);
    if (lane_index() == 0) reinterpret_cast<char*>(smem.flags + stage)[warp_index()] = flags;
    smem.halo_pipeline.producer_commit(halo_state);
    halo_state.advance();
  }

  // Of this thread's query in a halo tile. A column without one is masked, and takes a neighbour's.
  __device__ Statistics statistics_of(const HaloTile& tile, const WorkTile& work) const {
    const Strides& strides = arguments.statistics;
    u32 column = min(threadIdx.x, geometry.halo - 1);
    int index = work.batch * int(strides.batch) + tile.head * int(strides.head);
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Axis& axis = geometry.axes[a];
      const int at = work.grid_corner(tile, a) + (a ? pop_digit(column, axis.halo) : column);
      const int position = wraps(a) ? min(at, work.length[a] - 1) : max(at, 0);
      index += (work.group[a] + position * axis.dilation) * int(strides.axes[a]);
    }
    return tensors.statistics[index];
  }
};
