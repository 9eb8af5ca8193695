// The product on Hopper's tensor cores: of float16, bfloat16, TF32, or split float32 (scaling.cuh).
//
// Blocks are persistent and warp-specialized. One producer thread fills a pipeline by TMA, with 128
// bytes of K per stage, and CONSUMERS warpgroups multiply 64 rows each. A cluster's blocks take
// tiles below one another, and each multicasts its part of B. Bound by the tensor cores, and in
// long runs by the power that they draw.
#include "epilogue.cuh"

constexpr int TILE_M = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int A_BYTES = TILE_M * SWIZZLE_BYTES, STAGE_BYTES = A_BYTES + TILE_N * SWIZZLE_BYTES;
constexpr int TILE_K = SWIZZLE_BYTES / sizeof(Element);

static_assert(SEGMENT % Accumulators::UNROLL == 0, "a segment is whole unrolled iterations");
static_assert(!SPLIT || COMPENSATED ||
                  STORE_STAGES * STORE_BYTES >= Acc::SIZE * WARP * sizeof(float),
              "the store buffers hold the third sum");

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
  char buffers[CONSUMER_WARPS][STORE_STAGES * STORE_BYTES];
  Pipeline<STAGES, CLUSTER> pipeline;
};

using State = PipelineState<STAGES>;

// Rasterization: tiles go down `group_m` rows before they go right, so that those which run
// together find their operands in L2.
__device__ inline TileCoord tile_of(u32 cluster_tile, const Arguments& arguments) {
  const u32 rows = arguments.cluster_rows, columns = arguments.tile_columns;
  const u32 group_m = arguments.group_m;
  const u32 matrix = cluster_tile / (rows * columns), in_matrix = cluster_tile % (rows * columns);
  const u32 first_row = in_matrix / (group_m * columns) * group_m;
  const u32 height = min(group_m, rows - first_row);
  const u32 in_group = in_matrix - first_row * columns;
  const u32 row = (first_row + in_group % height) * CLUSTER + blockIdx.x % CLUSTER;
  return {matrix, row * TILE_M, in_group / height * TILE_N};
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
__device__ inline void mainloop(Accumulators& acc, SharedStorage& smem, State& state, u32 stages,
                                u32 warp) {
  const A a(shared_address(smem.stages) + warp / 4 * 64 * SWIZZLE_BYTES);
  const B b(shared_address(smem.stages) + A_BYTES);
  u32 left = stages;
  do {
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
    acc.end_segment({left == stages, left == segment, shared_address(smem.buffers[warp])});
    left -= segment;
  } while (left > 0);
}

__device__ inline void consume(SharedStorage& smem, const Tensors& tensors,
                               const Arguments& arguments, const TensorMap& out, u32 warp) {
  const Gemm& gemm = arguments.gemm;
  State state;
  pdl_wait();
  for (u32 cluster_tile = blockIdx.x / CLUSTER; cluster_tile < u32(arguments.cluster_tiles);
       cluster_tile += gridDim.x / CLUSTER) {
    TileCoord coord = tile_of(cluster_tile, arguments);
    coord.row += warp * WARP_ROWS;
    Accumulators acc;
    mainloop(acc, smem, state, stages_of(gemm), warp);

    if constexpr (SPLIT) {
      const ScratchLayout& layout = arguments.layout;
      const RowScale* rows = layout.rows.of(tensors.scratch, gemm, coord.matrix);
      const RowScale* columns = layout.columns.of(tensors.scratch, gemm, coord.matrix);
      if (!unscale_if_safe(acc.result, coord, gemm, rows, columns)) {
        const u32 work = unscale(acc.result, coord, gemm, rows, columns);
        if (work && lane_index() == 0) atomicAdd(&layout.repair_info(tensors.scratch).work, work);
      }
    }
    add_bias(acc.result, coord, gemm, tensors.bias);
    const i64 matrix = gemm.offset(coord.matrix, gemm.out);
    const u32 buffers = shared_address(smem.buffers[warp]);
    if constexpr (TMA_STORE) {
      store_by_tma(acc.result, coord, out, matrix, buffers);
    } else {
      store_strided(acc.result, coord, gemm, tensors.out + matrix, buffers);
    }
  }
  if (TMA_STORE && lane_index() == 0) tma_store_wait<0>();
}

// An otherwise idle warp finds the groups' weights of outliers.cuh. The groups rotate from tile to
// tile, so that heavy rows at regular intervals still reach them all.
__device__ inline void reduce_group_weights(char* scratch, const Arguments& arguments) {
  const Gemm& gemm = arguments.gemm;
  const ScratchLayout& layout = arguments.layout;
  float max_weight = 0;
  pdl_wait();
  for (u32 cluster_tile = blockIdx.x / CLUSTER; cluster_tile < u32(arguments.cluster_tiles);
       cluster_tile += gridDim.x / CLUSTER) {
    const TileCoord tile = tile_of(cluster_tile, arguments);
    const u32 rotation = gemm.unsplit(tile.matrix) + tile.row / TILE_M + tile.column / TILE_N;
    const u32 lane = (lane_index() + rotation) % WARP;
    const auto weight = [&](const ScratchLayout::Scales& scales, u32 first, u32 count, u32 end) {
      const RowScale* row_scales = scales.of(scratch, gemm, tile.matrix);
      float weight = 0;
#pragma unroll
      for (u32 i = 0; i < count; i += WARP) {
        if (first + lane + i < end) weight = fmaxf(weight, row_scales[first + lane + i].weight);
      }
      return weight;
    };
    const float row = weight(layout.rows, tile.row, TILE_M, gemm.m);
    const float column = weight(layout.columns, tile.column, TILE_N, gemm.n);
    max_weight = fmaxf(max_weight, group_weight(row, column));
  }
  atomicMax(layout.repair_info(scratch).group_weights + lane_index(), __float_as_uint(max_weight));
}

// Whether so many sums look risky that bf16x6.cu should take over at once. A lane samples one.
__device__ inline bool looks_heavy_tailed(char* scratch, const Arguments& arguments) {
  constexpr int LEAST_RISKY = 6;
  const Gemm& gemm = arguments.gemm;
  const auto sample = [&](const ScratchLayout::Scales& scales, i64 size) {
    return risk(scales.of(scratch, gemm, 0)[size * lane_index() / WARP]);
  };
  const float both =
      sample(arguments.layout.rows, gemm.m) * sample(arguments.layout.columns, gemm.n);
  return __popc(__ballot_sync(FULL_MASK, both > 1)) >= LEAST_RISKY;
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    matmul_wgmma(Tensors tensors, const __grid_constant__ Arguments arguments,
                 const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                 const __grid_constant__ TensorMap out) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& smem = memory[0];
  const u32 warp = warp_uniform(warp_index());
  const bool produces = threadIdx.x == CONSUMER_WARPS * WARP;
  if (threadIdx.x == 0) smem.pipeline.init(CONSUMER_WARPS);
  if (produces) prefetch_tensormap(a), prefetch_tensormap(b), prefetch_tensormap(out);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();
  if (SPLIT && arguments.layout.takeover_work) {
    pdl_wait();
    if (looks_heavy_tailed(tensors.scratch, arguments)) {
      if (threadIdx.x == 0 && blockIdx.x == 0) {
        arguments.layout.repair_info(tensors.scratch).work = arguments.layout.takeover_work;
      }
      return;
    }
  }

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) setmaxnreg_dec<40>();
    if (produces) produce(smem, arguments, a, b);
    if (SPLIT && warp == CONSUMER_WARPS + 1) reduce_group_weights(tensors.scratch, arguments);
    __syncwarp();
  } else {
    if constexpr (CONSUMERS > 1) setmaxnreg_inc<232>();
    consume(smem, tensors, arguments, out, warp);
  }
  // No block may exit while another can still arrive on its barriers.
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();
}
