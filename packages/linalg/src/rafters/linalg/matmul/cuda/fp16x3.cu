// A float32 product from three products of float16 parts (scaling.cuh), for a large A and a smaller
// B. split.cu has split B. A is split on the chip, so it is read once and in any layout.
//
// Blocks are persistent and warp-specialized. One thread fills a pipeline by TMA. If TMA cannot
// read A, its warpgroup copies that with `cp.async`. Two consumer warpgroups split 64 rows of A
// each, in registers, and multiply. Bound by instruction issue, or for a narrow B by memory.
#include <rafters/pipeline.cuh>

#include "fp16_parts.cuh"
#include "row_store.cuh"
#include "row_tiles.cuh"
#include "split_accumulators.cuh"
#include "unscale.cuh"

constexpr int B_BYTES = TILE_N * SWIZZLE_BYTES;
constexpr int PRODUCER_REGISTERS = TILE_N < 128 ? 40 : 24;

using TmaA = TmaTile<A_MN_MAJOR>;
using TileOfA = conditional_t<A_BY_TMA, TmaA, RawA>;

struct alignas(SWIZZLE_ALIGNMENT) SharedStorage {
  char b[STAGES][B_BYTES], a[STAGES][RawA::BYTES];
  StoreBuffer buffers[CONSUMER_WARPS];  // also for the third sum of `SplitAccumulators`
  ColumnScales columns[CONSUMER_WARPS];
  float column_weights[CONSUMER_WARPS][WARP];
  PerThreadPipeline<STAGES> pipeline;
  RepairInfo repair_info;
};

// With A_BY_TMA, the `is_issuer` thread runs this alone.
__device__ inline void load(SharedStorage& smem, const Tensors& tensors, const Arguments& args,
                            const TensorMap& a_map, const TensorMap& b_map, bool is_issuer) {
  const Gemm& gemm = args.gemm;
  PipelineState<STAGES> state;
  for (u32 tile = blockIdx.x; tile < u32(args.tiles); tile += gridDim.x) {
    const auto [matrix, row, column] = tile_of(tile, args);
    const i64 of_a = gemm.offset(matrix, gemm.a);
    TileCopier<TILE_M, A_MN_MAJOR, A_PACK> copier(tensors.a + of_a, gemm.a, row, gemm.m);
    const int of_b = gemm.offset(matrix, gemm.b), k_size = gemm.k_of(matrix);
    // A's map has all of K, so that TMA reads zeros beyond the last split.
    const int first_k = SPLITS_K ? matrix % u32(gemm.batch[0]) * gemm.k : 0;
#pragma unroll 1
    for (int k = 0; k < k_size; k += TILE_K, state.advance()) {
      smem.pipeline.producer_wait(state);
      Mbarrier& full = smem.pipeline.full[state.stage];
      const u32 a = shared_address(smem.a[state.stage]);
      if constexpr (!A_BY_TMA) {
        copier.copy_next(a, gemm.a, k_size - k);
        full.arrive_after_cp_async();
      }
      if (!is_issuer) continue;
      full.arrive_expect_tx(B_BYTES + A_BY_TMA * RawA::BYTES);
      if constexpr (A_BY_TMA && A_MN_MAJOR) {
#pragma unroll
        for (int i = 0; i < TILE_M; i += TmaA::BOX_ROWS) {
          tma_load(a + i * SWIZZLE_BYTES, a_map, row + i, first_k + k, of_a, &full);
        }
      } else if constexpr (A_BY_TMA) {
        tma_load(a, a_map, first_k + k, row, of_a, &full);
      }
      tma_load(shared_address(smem.b[state.stage]), b_map, 2 * k, column, of_b, &full);
    }
  }
  pdl_launch_dependents();
  cp_async_commit();
  cp_async_wait<0>();
}

// Leaves the rows' weights in the scratch memory, and returns the lane's: of the warp's 16 rows,
// the first two lanes of every four have one.
__device__ inline float store_weights(const RowScale (&rows)[2], TileCoord coord, char* scratch,
                                      const Arguments& args) {
  const u32 lane = lane_index(), row = row_of(coord, lane % 2 * 2);
  const float weight = lane % 4 >= 2 ? 0 : lane % 2 ? rows[1].weight : rows[0].weight;
  if (!coord.column && lane % 4 < 2 && row < args.gemm.m) {
    args.layout.rows.of(scratch, args.gemm, coord.matrix)[row].weight = weight;
  }
  return weight;
}

__device__ inline void consume(SharedStorage& smem, const Tensors& tensors, const Arguments& args,
                               u32 warp) {
  const Gemm& gemm = args.gemm;
  const u32 lane = lane_index();
  ColumnScales& columns = smem.columns[warp];
  void* buffer = smem.buffers + warp;
  PipelineState<STAGES> state;
  for (u32 tile = blockIdx.x; tile < u32(args.tiles); tile += gridDim.x) {
    TileCoord coord = tile_of(tile, args);
    // The host chooses the grid so that a block often stays in one column of tiles.
    const bool has_columns = tile != blockIdx.x && gridDim.x % u32(args.tile_columns) == 0 &&
                             tile < u32(args.tile_rows) * u32(args.tile_columns);
    if (!has_columns) {
      __syncwarp();
      smem.column_weights[warp][lane] =
          columns.load(args.layout.columns.of(tensors.scratch, gemm, coord.matrix), tensors.bias,
                       coord.column, gemm);
      __syncwarp();
    }

    SplitAccumulators<STEPS> acc;
    OnlineSplitter<TileOfA> splitter;
    Fragments a;
    const auto next_stage = [&] {
      smem.pipeline.consumer_wait(state);
      return TileOfA::at_element(shared_address(smem.a[state.stage]),
                                 warp * WARP_ROWS + row_of({}, 0), lane % 4 * 2);
    };
    const u32 k_size = gemm.k_of(coord.matrix);
    u32 k = 0, adapted_k = 0;
    float factors[2];
    splitter.adapt(next_stage(), factors);

    // The inner loop ends with a segment, or for one warp before a stage that does not fit its
    // scales. It must not be unrolled, as a warpgroup's warps must meet at the same `wgmma`.
#pragma unroll 1
    while (true) {
      const u32 start = k / SEGMENT_K * SEGMENT_K, end = min(k_size, start + SEGMENT_K);
#pragma unroll 1
      while (splitter.split(next_stage(), a, k == adapted_k)) {
        acc.mma_stage(a, SmemDescriptor<false>(shared_address(smem.b[state.stage])), k > start, 0);
        acc.result.fence_operands();
        wgmma_wait<0>();
        smem.pipeline.consumer_release(state.stage);
        state.advance();
        if ((k += TILE_K) >= end) break;
      }
      if (k >= k_size) break;
      if (k == end) {
        acc.end_segment(start == 0, buffer);
      } else {
        splitter.adapt(next_stage(), factors), adapted_k = k;
        if (__any_sync(FULL_MASK, factors[0] * factors[1] < 1))
          acc.rescale(factors, start == 0, buffer);
      }
    }
    acc.finish(k_size <= SEGMENT_K, buffer, columns.has_low ? splitter.have_low_parts(a) : 0);

    const RowScale rows[] = {splitter.row_scale(0, k_size), splitter.row_scale(1, k_size)};
    coord = tile_of(keep_in_register(tile), args);
    coord.row += warp * WARP_ROWS;
    const float weight = group_weight(store_weights(rows, coord, tensors.scratch, args),
                                      smem.column_weights[warp][lane]);
    unscale(acc.result, coord, rows, columns, tensors.bias, tensors.scratch, args.layout, gemm);
    note_weights(smem.repair_info, weight, acc.result, coord, gemm);
    store_rows<OUT_PACKED, BULK_STORE>(acc.result, coord, gemm, tensors.out, buffer);
  }
  bar_sync<CONSUMERS * WARPGROUP>(CONSUMER_BARRIER);
  if (warp == 0) args.layout.repair_info(tensors.scratch).add_weights(smem.repair_info);
  if (BULK_STORE) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    matmul_fp16x3(Tensors tensors, const __grid_constant__ Arguments arguments,
                  const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b) {
  static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "the host allocates less");
  extern __shared__ SharedStorage memory[];
  SharedStorage& smem = memory[0];
  const u32 warp = warp_uniform(warp_index());
  if (threadIdx.x == 0) smem.pipeline.init(CONSUMERS * WARPGROUP, A_BY_TMA ? 0 : WARPGROUP);
  if (warp == 1) smem.repair_info.clear(), prefetch_tensormap(a), prefetch_tensormap(b);
  __syncthreads();
  pdl_wait();
  // Of A, split.cu has seen the first rows.
  const ScratchLayout& layout = arguments.layout;
  const i64 sampled = min(arguments.gemm.m, i64(WARP));
  if (!LONG_SUM && layout.takeover_work &&
      looks_heavy_tailed(tensors.scratch, layout, arguments.gemm, sampled))
    return;

  if (warp >= CONSUMER_WARPS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    const bool is_issuer = threadIdx.x == CONSUMER_WARPS * WARP;
    if (is_issuer || !A_BY_TMA) load(smem, tensors, arguments, a, b, is_issuer);
  } else {
    setmaxnreg_inc<(504 - PRODUCER_REGISTERS) / CONSUMERS>();
    consume(smem, tensors, arguments, warp);
  }
}
