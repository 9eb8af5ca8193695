// The product on Hopper's tensor cores: of float16, bfloat16, TF32, or split float32 (scaling.cuh).
//
// Blocks are persistent and warp-specialized. One producer thread fills a pipeline by TMA, with 128
// bytes of K per stage, and CONSUMERS warpgroups multiply 64 rows each. A cluster's blocks take
// tiles below one another, and each multicasts its part of B. Bound by the tensor cores, and in
// long runs by the power that they draw.
#include <rafters/pipeline.cuh>
#include <rafters/raster.cuh>

#include "box_store.cuh"
#include "plain_accumulators.cuh"
#include "row_store.cuh"
#include "split_accumulators.cuh"
#include "tile_scales.cuh"

constexpr int TILE_M = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int A_BYTES = TILE_M * SWIZZLE_BYTES, STAGE_BYTES = A_BYTES + TILE_N * SWIZZLE_BYTES;
constexpr int TILE_K = SWIZZLE_BYTES / sizeof(Element);
constexpr u32 CONSUMER_BARRIER = 1;

// Of a warp, for its stores. The third sum of `SplitAccumulators` lies there too.
constexpr int BUFFER_BYTES = SPLIT && !TMA_STORE ? sizeof(StoreBuffer) : STORE_STAGES * STORE_BYTES;

using Accumulators = conditional_t<SPLIT, SplitAccumulators<PROMOTE_STEPS>, PlainAccumulators>;

static_assert(SEGMENT % Accumulators::UNROLL == 0, "a segment is whole unrolled iterations");
static_assert(!SPLIT || BUFFER_BYTES >= THIRD_SUM_BYTES);

struct Tensors {
  const void *a, *b;  // read through their maps
  const Bias* bias;
  Result* out;
  char* scratch;
};

// For a tensor with a map, the batch strides are in units of the map's third coordinate.
struct Arguments {
  Gemm gemm;
  i64 cluster_tiles, cluster_rows, tile_columns, group_m;
  ScratchLayout layout;
};

struct alignas(SWIZZLE_ALIGNMENT) SharedStorage {
  char stages[STAGES][STAGE_BYTES];
  char buffers[CONSUMER_WARPS][BUFFER_BYTES];
  Pipeline<STAGES, CLUSTER> pipeline;
  PerThreadPipeline<2> scales;
  conditional_t<SPLIT, TileScales<TILE_M>, char> tiles[2];  // so what uses them is a template
  RepairInfo repair_info;
};

using State = PipelineState<STAGES>;

__device__ inline TileCoord tile_of(u32 cluster_tile, const Arguments& arguments) {
  const u32 rows = arguments.cluster_rows, columns = arguments.tile_columns;
  const u32 matrix = cluster_tile / (rows * columns), in_matrix = cluster_tile % (rows * columns);
  const TileIndex tile = grouped_tile(in_matrix, rows, columns, arguments.group_m);
  return {matrix, (tile.row * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, tile.column * TILE_N};
}

// Rounded up to the unrolled loop. Beyond K, TMA reads zeros.
__device__ inline u32 stages_of(const Gemm& gemm) {
  constexpr u32 UNROLLED_K = Accumulators::UNROLL * TILE_K;
  return (u32(gemm.k) + UNROLLED_K - 1) / UNROLLED_K * Accumulators::UNROLL;
}

template <bool IS_MN_MAJOR, int EXTENT, int BLOCKS>
__device__ void load_operand(u32 target, const TensorMap& map, int mn, int k, int z,
                             Mbarrier* barrier) {
  if constexpr (IS_MN_MAJOR) {
    static_assert(EXTENT % 64 == 0, "an MN-major box holds 64 rows");
#pragma unroll
    for (int i = 0; i < EXTENT; i += 64) {
      tma_load_multicast<BLOCKS>(target + i * SWIZZLE_BYTES, map, mn + i, k, z, barrier);
    }
  } else {
    tma_load_multicast<BLOCKS>(target, map, k, mn, z, barrier);
  }
}

__device__ inline void produce(SharedStorage& smem, const Arguments& arguments, const TensorMap& a,
                               const TensorMap& b) {
  constexpr int N_PER_BLOCK = TILE_N / CLUSTER;
  const Gemm& gemm = arguments.gemm;
  const u32 first_column = blockIdx.x % CLUSTER * N_PER_BLOCK, stages = stages_of(gemm);
  State state;
  for (u32 cluster_tile = blockIdx.x / CLUSTER; cluster_tile < u32(arguments.cluster_tiles);
       cluster_tile += gridDim.x / CLUSTER) {
    const TileCoord tile = tile_of(cluster_tile, arguments);
    const int a_z = gemm.offset(tile.matrix, gemm.a);
    const int b_z = gemm.offset(tile.matrix, gemm.b);
    pdl_wait();
#pragma unroll 1
    for (u32 k = 0; k < stages * TILE_K; k += TILE_K, state.advance()) {
      Mbarrier* barrier = smem.pipeline.producer_acquire(state, STAGE_BYTES);
      const u32 stage = shared_address(smem.stages[state.stage]);
      load_operand<A_MN_MAJOR, TILE_M, 1>(stage, a, tile.row, k, a_z, barrier);
      load_operand<B_MN_MAJOR, N_PER_BLOCK, CLUSTER>(stage + A_BYTES + first_column * SWIZZLE_BYTES,
                                                     b, tile.column + first_column, k, b_z,
                                                     barrier);
    }
  }
  pdl_launch_dependents();
}

// A stage is released one iteration late, when its `wgmma`s are known to be done.
template <class Accumulators, int SEGMENT>
__device__ Acc mainloop(SharedStorage& smem, State& state, u32 stages, u32 warp,
                        u32 have_low_parts = 0) {
  Accumulators acc;
  const SmemDescriptor<A_MN_MAJOR> a(shared_address(smem.stages) + warp / 4 * 64 * SWIZZLE_BYTES);
  const SmemDescriptor<B_MN_MAJOR> b(shared_address(smem.stages) + A_BYTES);
  u32 left = stages;
  while (true) {
    const u32 segment = SEGMENT > 0 ? min(left, u32(SEGMENT)) : left;
    u32 previous = 0, i = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int unrolled = 0; unrolled < Accumulators::UNROLL; ++unrolled, ++i) {
        const u32 bytes = state.stage * STAGE_BYTES;
        const bool accumulate = unrolled > 0 || i > 0;
        smem.pipeline.consumer_wait(state);
        acc.mma_stage(a.plus_bytes(bytes), b.plus_bytes(bytes), accumulate, unrolled);
        if (accumulate) smem.pipeline.consumer_release(previous);
        previous = state.stage;
        state.advance();
      }
    } while (i < segment);
    wgmma_wait<0>();
    smem.pipeline.consumer_release(previous);
    const bool is_first = !SEGMENT || left == stages;
    if (!SEGMENT || (left -= segment) == 0) {
      acc.finish(is_first, smem.buffers[warp], have_low_parts);
      return acc.result;
    }
    if constexpr (SEGMENT > 0) acc.end_segment(is_first, smem.buffers[warp]);
  }
}

// If it ADAPTS, a tile in which one term may dominate a sum is promoted after every k-step.
template <class Scales>
__device__ Acc split_product(SharedStorage& smem, State& state, const Scales& tile, TileCoord coord,
                             const Tensors& tensors, const Arguments& arguments, u32 warp) {
  const Gemm& gemm = arguments.gemm;
  const u32 have_low = tile.low_parts_of(warp);
  Acc acc = ADAPTS && warp_uniform(tile.may_be_dominated)
                ? mainloop<SplitAccumulators<1>, 0>(smem, state, stages_of(gemm), warp, have_low)
                : mainloop<Accumulators, SEGMENT>(smem, state, stages_of(gemm), warp, have_low);
  // `load_scales` has left these in L1.
  const RowScale* all = arguments.layout.rows.of(tensors.scratch, gemm, coord.matrix);
  const RowScale rows[] = {all[min(row_of(coord, 0), u32(gemm.m) - 1)],
                           all[min(row_of(coord, 2), u32(gemm.m) - 1)]};
  unscale(acc, coord, rows, tile.columns, tensors.bias, tensors.scratch, arguments.layout, gemm);
  return acc;
}

template <class Storage>
__device__ void consume(Storage& smem, const Tensors& tensors, const Arguments& arguments,
                        const TensorMap& out, u32 warp) {
  const Gemm& gemm = arguments.gemm;
  State state;
  PipelineState<2> of_scales;
  pdl_wait();
  for (u32 cluster_tile = blockIdx.x / CLUSTER; cluster_tile < u32(arguments.cluster_tiles);
       cluster_tile += gridDim.x / CLUSTER) {
    TileCoord coord = tile_of(cluster_tile, arguments);
    coord.row += warp * WARP_ROWS;
    Acc acc;
    if constexpr (SPLIT) {
      smem.scales.consumer_wait(of_scales);
      acc =
          split_product(smem, state, smem.tiles[of_scales.stage], coord, tensors, arguments, warp);
      smem.scales.consumer_release(of_scales.stage);
      of_scales.advance();
      if (LONG_SUM) note_weights(smem.repair_info, 0, acc, coord, gemm);
    } else {
      acc = mainloop<Accumulators, SEGMENT>(smem, state, stages_of(gemm), warp);
      add_bias(acc, coord, gemm, tensors.bias);
    }
    const i64 matrix = gemm.offset(coord.matrix, gemm.out);
    const u32 buffers = shared_address(smem.buffers + warp);
    if constexpr (TMA_STORE) {
      store_by_tma<STORE_STAGES>(acc, coord, out, matrix, buffers);
    } else if constexpr (SPLIT) {
      store_rows<OUT_PACKED, BULK_STORE>(acc, coord, gemm, tensors.out, smem.buffers[warp]);
    } else {
      store_strided(acc, coord, gemm, tensors.out + matrix, buffers);
    }
  }
  if constexpr (LONG_SUM) {
    bar_sync<CONSUMERS * WARPGROUP>(CONSUMER_BARRIER);
    if (warp == 0) arguments.layout.repair_info(tensors.scratch).add_weights(smem.repair_info);
  }
  if (TMA_STORE ? lane_index() == 0 : BULK_STORE) tma_store_wait<0>();
}

// One warp runs this. It also finds the groups' weights of outliers.cuh.
template <class Storage>
__device__ void load_scales(Storage& smem, const Tensors& tensors, const Arguments& arguments) {
  const Gemm& gemm = arguments.gemm;
  const ScratchLayout& layout = arguments.layout;
  PipelineState<2> state;
  float max_weight = 0;
  pdl_wait();
  for (u32 cluster_tile = blockIdx.x / CLUSTER; cluster_tile < u32(arguments.cluster_tiles);
       cluster_tile += gridDim.x / CLUSTER, state.advance()) {
    const TileCoord coord = tile_of(cluster_tile, arguments);
    smem.scales.producer_wait(state);
    const float weight =
        smem.tiles[state.stage].load(coord, tensors.bias, tensors.scratch, layout, gemm);
    smem.scales.producer_commit(state);
    const u32 rotation = gemm.unsplit(coord.matrix) + coord.row / TILE_M + coord.column / TILE_N;
    max_weight = fmaxf(max_weight, __shfl_sync(FULL_MASK, weight, lane_index() + rotation));
  }
  atomicMax(layout.repair_info(tensors.scratch).group_weights + lane_index(),
            __float_as_uint(max_weight));
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    matmul_wgmma(Tensors tensors, const __grid_constant__ Arguments arguments,
                 const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                 const __grid_constant__ TensorMap out) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& smem = memory[0];
  const u32 warp = warp_uniform(warp_index());
  const bool produces = threadIdx.x == CONSUMER_WARPS * WARP;
  static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "the host allocates less");
  if (threadIdx.x == 0) smem.pipeline.init(CONSUMER_WARPS);
  if (SPLIT && threadIdx.x == WARP)
    smem.scales.init(CONSUMERS * WARPGROUP, WARP, /*has_tma=*/false);
  if (LONG_SUM && warp == 2) smem.repair_info.clear();
  if (produces) prefetch_tensormap(a), prefetch_tensormap(b), prefetch_tensormap(out);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();
  if (SPLIT && !LONG_SUM && arguments.layout.takeover_work) {
    pdl_wait();
    if (looks_heavy_tailed(tensors.scratch, arguments.layout, arguments.gemm, arguments.gemm.m))
      return;
  }

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) setmaxnreg_dec<40>();
    if (produces) produce(smem, arguments, a, b);
    if constexpr (SPLIT) {
      if (warp == CONSUMER_WARPS + 1) load_scales(smem, tensors, arguments);
    }
    __syncwarp();
  } else {
    if constexpr (CONSUMERS > 1) setmaxnreg_inc<232>();
    consume(smem, tensors, arguments, out, warp);
  }
  // No block may exit while another can still arrive on its barriers.
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();
}
