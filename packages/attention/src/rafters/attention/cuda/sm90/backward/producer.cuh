// The producer warpgroup, which alone knows the geometry. It loads the tiles, and each thread
// writes one own token's mask and offsets, and one halo query's statistics.
#pragma once
#include "../scheduler.cuh"
#include "storage.cuh"

struct Producer {
  const Tensors& tensors;
  const Arguments& arguments;
  Source own[2], halo[2], extra[2], out;
  SharedStorage& smem;
  const Geometry& geometry = arguments.geometry;
  const u32 place = place_in_halo_tile(geometry);
  Loader<1> own_loader{smem.own_pipeline};
  HaloLoader<D> halo_loader{smem.halo_pipeline, smem.key_mask, true};
  u32 held_out = 0;  // a bit for each stage whose spare rows the output has overwritten

  __device__ void run() {
    for (u32 index = blockIdx.x; index < geometry.work_tiles;
         index = next_work_tile(index, tile_counter(), smem.next_tile)) {
      const WorkTile work(index, geometry);
      if (work.exists()) load_work_tile(work);
    }
    halo_loader.flush();
    own_loader.begin<>(0);
    if (threadIdx.x == 0) smem.steps = 0;
    own_loader.commit();
    finish_copies();
  }

 private:
  __device__ u32* tile_counter() const {
    return tensors.tile_counters ? tensors.tile_counters + OWNS_KEYS : nullptr;
  }

  // The consumers' halves of the own tile lie one after the other on the outermost axis, so each
  // skips halo tiles at one end of it. That axis runs fastest, which spreads the skips evenly.
  __device__ void load_work_tile(const WorkTile& work) {
    const Row row(threadIdx.x, work);
    if (!OWNS_KEYS) load_out(work);
    halo_loader.flush();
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
    const bool is_shown = MASKED && OWNS_KEYS && tensors.mask[row.offset(arguments.mask, work)];
    own_loader.begin<D, DV>(geometry.own);
    own_loader.load_own<D>(smem.own[0], work, own[0]);
    own_loader.load_own<DV>(smem.own[1], work, own[1]);
    if (threadIdx.x == 0) smem.steps = work.steps;
    if (MASKED && OWNS_KEYS) smem.own_is_shown[own_loader.state.phase][threadIdx.x] = is_shown;
#pragma unroll
    for (int i = 0; i < GRADIENTS; ++i) {
      smem.offsets[own_loader.state.phase][i][threadIdx.x] =
          row.exists ? row.offset(arguments.gradients[i], work) : -1;
    }
    if (!OWNS_KEYS) smem.queries[threadIdx.x] = query;
    own_loader.commit();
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
    halo_loader.begin<DV>(geometry.own);
    halo_loader.load_own<DV>(smem.stages[halo_loader.state.stage].out, work, out);
    if (geometry.halo < TILE_N) held_out |= 1 << halo_loader.state.stage;
    halo_loader.commit();
  }

  __device__ void load_halo(const HaloTile& tile, const WorkTile& work, const Window& window) {
    const u32 stage = halo_loader.state.stage;
    const Statistics statistics = OWNS_KEYS ? statistics_of(tile, work) : Statistics{};
    const HaloToken token(tile, work, place);
    const u32 is_shown = token.read_mask(tensors.mask, arguments.mask);
    auto& tiles = smem.stages[stage].halo;
    halo_loader.begin_with_hidden<D, DV>(geometry.halo);
    halo_loader.load_halo<D>(tiles[0], token, is_shown, halo[0], extra[0]);
    halo_loader.load_halo<DV>(tiles[1], token, token.exists, halo[1], extra[1]);
    halo_loader.flush();
    if (HIDES_KEYS) smem.key_mask.shown[stage].set(is_shown);
    smem.bias.set(stage, tile, work, arguments.rpb);
    if (!OWNS_KEYS && held_out >> stage & 1) {
      for (auto& each : tiles) each.clear_spare_rows(geometry.halo, WARPGROUP);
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
      const SplitLse lse(statistics.lse, pending_scale(arguments));
      columns.unfolded_lse[threadIdx.x] = lse.unfolded;
      columns.exp_offset[threadIdx.x] = lse.exp_offset;
      columns.minus_delta[threadIdx.x] = exact_terms(-statistics.delta);
      fence_proxy_async();
      if (!lse.is_folded) flags |= HAS_UNFOLDED_LSE;
    }
    flags = __reduce_or_sync(FULL_MASK, flags);
    if (lane_index() == 0) reinterpret_cast<char*>(smem.flags + stage)[warp_index()] = flags;
    // A hidden key's dS is replaced by zero, but that still multiplies the key.
    halo_loader.commit_with_hidden(tiles[0], token.exists && !is_shown);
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
