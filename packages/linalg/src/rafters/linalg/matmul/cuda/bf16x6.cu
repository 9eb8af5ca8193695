// A float32 product from six products of bfloat16 parts (bf16_parts.cuh), on Hopper's tensor cores.
// The operands are split on the chip, so they are read once and in any layout.
//
// Blocks are persistent and warp-specialized. One warpgroup copies both operands to shared memory,
// and one splits B there. They cannot be the same, as the proxy fence after a split waits for the
// thread's copies. Two consumer warpgroups split 64 rows of A each, in registers, and multiply.
// Bound by instruction issue, of which a running `wgmma` leaves only about a third. With a side
// under about 48, bound by memory.
//
// If it TAKES_OVER, it follows wgmma.cu or fp16x3.cu, and runs only if that left too much to
// repair.
#include <rafters/pipeline.cuh>

#include "bf16x6_epilogue.cuh"
#include "row_store.cuh"
#include "row_tiles.cuh"

using RawB = RawTile<TILE_N, B_MN_MAJOR>;

struct alignas(128) SharedStorage {
  char a[RAW_STAGES][RawA::BYTES], b[RAW_STAGES][RawB::BYTES];
  Pack<u32, 4> parts[STAGES][STEPS][PARTS][2][TILE_N];  // of B, as `UnswizzledDescriptor` has it
  RowSum column_sums[STAGES][TILE_M];                   // in a tile's last stage
  conditional_t<BULK_STORE, StoreBuffer, char> buffers[CONSUMER_WARPS];
  PerThreadPipeline<RAW_STAGES> raw;
  PerThreadPipeline<STAGES> split;
  RepairInfo repair_info;
};

__device__ inline void load(SharedStorage& smem, const Tensors& tensors, const Arguments& args) {
  const Gemm& gemm = args.gemm;
  PipelineState<RAW_STAGES> state;
  pdl_wait();
  for (u32 tile = blockIdx.x; tile < u32(args.tiles); tile += gridDim.x) {
    const auto [matrix, row, column] = tile_of(tile, args);
    TileCopier<TILE_M, A_MN_MAJOR, A_PACK> a(tensors.a + gemm.offset(matrix, gemm.a), gemm.a, row,
                                             gemm.m);
    TileCopier<TILE_N, B_MN_MAJOR, B_PACK> b(tensors.b + gemm.offset(matrix, gemm.b), gemm.b,
                                             column, gemm.n);
#pragma unroll 1
    for (int k_left = gemm.k_of(matrix); k_left > 0; k_left -= TILE_K, state.advance()) {
      smem.raw.producer_wait(state);
      b.copy_next(shared_address(smem.b[state.stage]), gemm.b, k_left);
      a.copy_next(shared_address(smem.a[state.stage]), gemm.a, k_left);
      smem.raw.full[state.stage].arrive_after_cp_async();
    }
  }
  pdl_launch_dependents();
  cp_async_commit();
  cp_async_wait<0>();
}

// A thread splits a row of B. Columns are permuted within a step as in `Fragments`.
__device__ inline void split_row(SharedStorage& smem, u32 buffer, u32 stage,
                                 RowSplitter& splitter) {
  const u32 row = threadIdx.x % WARPGROUP;
  const RawB raw = RawB::at_element(shared_address(smem.b[buffer]), row, 0);
  Pack<float, 4> values[4];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) {
    const int step = i / 2, half = i % 2;
#pragma unroll
    for (int t = 0; t < 4 * !half; ++t) values[t] = read_columns<4>(raw, 0, STEP_K * step + 4 * t);
    Pack<u32, 4> parts[PARTS];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      splitter.split(values[t][2 * half], values[t][2 * half + 1], parts[HIGH].words[t],
                     parts[MIDDLE].words[t], parts[LOW].words[t]);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) smem.parts[stage][step][part][half][row] = parts[part];
  }
}

__device__ inline void split_b(SharedStorage& smem, const Arguments& args) {
  const u32 row = threadIdx.x % WARPGROUP;
  PipelineState<RAW_STAGES> raw_state;
  PipelineState<STAGES> state;
  for (u32 tile = blockIdx.x; tile < u32(args.tiles); tile += gridDim.x) {
    RowSplitter splitter;
#pragma unroll 1
    for (int k_left = args.gemm.k_of(tile_of(tile, args).matrix); k_left > 0; k_left -= TILE_K) {
      smem.split.producer_wait(state);
      smem.raw.consumer_wait(raw_state);
      if (row < TILE_N) split_row(smem, raw_state.stage, state.stage, splitter);
      if (k_left <= TILE_K) smem.column_sums[state.stage][row] = splitter.row_sum<1>();
      fence_proxy_async();
      smem.split.producer_commit(state);
      state.advance(), raw_state.advance();
    }
  }
}

// A thread's operands of `wgmma` for a step. Its 4 neighbouring columns stand for the two pairs,
// 8 apart, that `wgmma` expects.
struct Fragments {
  u32 parts[PARTS][4];

  __device__ void load(RawA raw, int step, RowSplitter (&splitters)[2]) {
#pragma unroll
    for (int below = 0; below < 2; ++below) {
      const auto x = read_columns<4>(raw, 8 * below, STEP_K * step);
#pragma unroll
      for (int i = below; i < 4; i += 2) {
        splitters[below].split(x[i - below], x[i - below + 1], parts[HIGH][i], parts[MIDDLE][i],
                               parts[LOW][i]);
      }
    }
  }
};

// Tensor cores truncate each term to 25 bits below the largest. So the small products come first,
// and `partial` is promoted into `result` every PROMOTE_STEPS, by Kahan's summation.
struct Accumulators {
  Acc result = {}, partial = {};

  __device__ void multiply(const Fragments* a, UnswizzledDescriptor<TILE_N> b) {
    const auto add = [&](int step, int of_a, int of_b) {
      wgmma<bf16>(partial, a[step].parts[of_a], b.k_step(step * PARTS + of_b));
    };
    partial.fence_operands();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < PROMOTE_STEPS; ++i) {
      add(i, LOW, HIGH), add(i, HIGH, LOW), add(i, MIDDLE, MIDDLE);
      add(i, MIDDLE, HIGH), add(i, HIGH, MIDDLE);
    }
#pragma unroll
    for (int i = 0; i < PROMOTE_STEPS; ++i) add(i, HIGH, HIGH);
    wgmma_commit();
  }

  __device__ void wait() { wgmma_wait<0>(), partial.fence_operands(); }
};

__device__ inline void consume(SharedStorage& smem, const Tensors& tensors, const Arguments& args,
                               u32 warp) {
  const u32 lane = lane_index();
  PipelineState<STAGES> state;
  PipelineState<RAW_STAGES> raw_state;
  Findings findings;
  pdl_wait();
  for (u32 tile = blockIdx.x; tile < u32(args.tiles); tile += gridDim.x) {
    TileCoord coord = tile_of(tile, args);
    Accumulators acc;
    RowSplitter splitters[2];
    TileSums sums;
    int k_left = args.gemm.k_of(coord.matrix);

    // Returns whether the tile has more stages.
    const auto stage = [&](bool is_odd) {
      const RawA raw = RawA::at_element(shared_address(smem.a[raw_state.stage]),
                                        warp * WARP_ROWS + lane / 4, lane % 4 * 4);
      const UnswizzledDescriptor<TILE_N> b(shared_address(smem.parts[state.stage]));
      Fragments a[STEPS];
      smem.split.consumer_wait(state);
      a[0].load(raw, 0, splitters);
      if constexpr (PROMOTE_STEPS == 1) {
        acc.multiply(a, b);
        a[1].load(raw, 1, splitters);
        smem.raw.consumer_release(raw_state.stage);
        yield_warp();  // or ptxas moves that split after the wait
        acc.wait();
        kahan_add<true>(acc.result, acc.partial, false);
        if (k_left > STEP_K) {
          acc.multiply(a + 1, b.k_step(PARTS));
          acc.wait();
        }
      } else {
        a[1].load(raw, 1, splitters);
        smem.raw.consumer_release(raw_state.stage);
        acc.multiply(a, b);
        acc.wait();
      }
      if ((k_left -= TILE_K) <= 0) sums.read_columns(smem.column_sums[state.stage]);
      smem.split.consumer_release(state.stage);
      state.advance(), raw_state.advance();
      kahan_add<true>(acc.result, acc.partial, PROMOTE_STEPS == 1 || is_odd);
      return k_left > 0;
    };
#pragma unroll 1
    while (stage(false) && (PROMOTE_STEPS == 1 || stage(true)));

    sums.rows[0] = splitters[0].row_sum<4>(), sums.rows[1] = splitters[1].row_sum<4>();
    coord.row += warp * WARP_ROWS;
    findings.add(acc.result, sums, coord, args.gemm, args.layout, tensors.scratch);
    add_bias(acc.result, coord, args.gemm, tensors.bias);
    store_rows<OUT_PACKED, BULK_STORE>(acc.result, coord, args.gemm, tensors.out,
                                       smem.buffers + warp);
  }
  findings.merge_into(smem.repair_info);
  bar_sync<CONSUMERS * WARPGROUP>(CONSUMER_BARRIER);
  if (warp == 0)
    args.layout.repair_info(tensors.scratch, TAKES_OVER + blockIdx.x).copy(smem.repair_info);
  if (BULK_STORE) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 2) * WARPGROUP, 1)
    matmul_bf16x6(Tensors tensors, const __grid_constant__ Arguments arguments) {
  static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "the host allocates less");
  extern __shared__ SharedStorage memory[];
  SharedStorage& smem = memory[0];
  const u32 warp = warp_uniform(warp_index());
  if constexpr (TAKES_OVER) {
    pdl_launch_dependents();
    pdl_wait();
    if (!arguments.layout.is_taken_over(tensors.scratch)) return;
  }
  if (threadIdx.x == 0) {
    smem.raw.init(CONSUMERS * WARPGROUP, WARPGROUP, /*has_tma=*/false);
    smem.split.init(CONSUMERS * WARPGROUP, WARPGROUP, /*has_tma=*/false);
  }
  if (warp == 1) smem.repair_info.clear();
  __syncthreads();

  if (warp >= CONSUMER_WARPS + 4) {
    setmaxnreg_dec<32>();
    load(smem, tensors, arguments);
  } else if (warp >= CONSUMER_WARPS) {
    setmaxnreg_dec<48>();
    split_b(smem, arguments);
  } else {
    setmaxnreg_inc<216>();
    consume(smem, tensors, arguments, warp);
  }
}
