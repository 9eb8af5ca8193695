// A linear layer's logits on Hopper's tensor cores, with the loss as the product's epilogue. The
// FORWARD keeps only each row's partial, and otherwise it writes the logits' gradient.
//
// Blocks are persistent and warp-specialized. One producer thread fills a pipeline by TMA, and two
// warpgroups multiply 64 rows each. The two blocks of a cluster each multicast half of the weight's
// tile. A cluster takes a run of tiles along the classes at a time.
//
// A finished tile is rounded to T, as stored logits would be. That frees the accumulator, so the
// epilogue runs under the next tile's first `wgmma`s. Bound by the tensor cores' power draw.
#include <rafters/pipeline.cuh>
#include <rafters/ptx/wgmma.cuh>
#include <rafters/raster.cuh>

#include "layer.cuh"

constexpr int WARP_ROWS = 16, CONSUMER_WARPS = TILE_M / WARP_ROWS;
constexpr int TILE_K = SWIZZLE_BYTES / sizeof(T), BOX_COLUMNS = TILE_K,
              BOXES = TILE_N / BOX_COLUMNS;
constexpr int X_BYTES = TILE_M * SWIZZLE_BYTES, STAGE_BYTES = X_BYTES + TILE_N * SWIZZLE_BYTES;

struct alignas(SWIZZLE_ALIGNMENT) SharedStorage {
  char stages[STAGES][STAGE_BYTES];
  char boxes[CONSUMER_WARPS][2][WARP_ROWS * SWIZZLE_BYTES];  // on their way to `out`
  Pipeline<STAGES, CLUSTER> pipeline;
};

// Calls `use(row, column, run, is_first_of_run)` for each tile of this block.
__device__ void each_tile(const Arguments& args, auto use) {
#pragma unroll 1
  for (u32 i = blockIdx.x / CLUSTER; i < args.row_tiles * args.runs; i += gridDim.x / CLUSTER) {
    const auto [row_tile, run] = grouped_tile(i, args.row_tiles, args.runs, args.group_m);
    const u32 row = (row_tile * CLUSTER + blockIdx.x % CLUSTER) * TILE_M;
    const u32 first = run * args.run_tiles * TILE_N;
    const u32 end = min(first + args.run_tiles * TILE_N, args.classes);
#pragma unroll 1
    for (u32 column = first; column < end; column += TILE_N) use(row, column, run, column == first);
  }
}

__device__ inline void produce(SharedStorage& smem, const Arguments& args, const TensorMap& x,
                               const TensorMap& weight) {
  const u32 own = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
  PipelineState<STAGES> state;
  each_tile(args, [&](u32 row, u32 column, u32, bool) {
#pragma unroll 1
    for (u32 k = 0; k < args.k_tiles * TILE_K; k += TILE_K, state.advance()) {
      Mbarrier* barrier = smem.pipeline.producer_acquire(state, STAGE_BYTES);
      const u32 stage = shared_address(smem.stages[state.stage]);
      tma_load(stage, x, k, row, 0, barrier);
      tma_load_multicast<CLUSTER>(stage + X_BYTES + own * SWIZZLE_BYTES, weight, k, column + own, 0,
                                  barrier);
    }
  });
}

// A consumer thread's part of a finished tile. It has two rows, 8 apart, and of every 8 columns
// two: pair j is in its row j % 2, at `first_column + j / 2 * 8`.
struct Epilogue {
  static constexpr int PAIRS = TILE_N / 4, BOX_PAIRS = PAIRS / BOXES;
  const Tensors& tensors;
  const Arguments& args;
  const TensorMap& out;
  const u32 boxes;

  Pack<T, 2> logits[PAIRS];
  u32 warp_row, run;
  int first_column = -1;  // before the first tile
  int target[2];
  Partial partials[2];  // of the run so far. A backward uses only `row_max`, which is the row's.
  Coefficients coefficients[2];

  __device__ u32 row(int r) const { return warp_row + lane_index() / 4 + 8 * r; }
  __device__ static int offset(int pair, int i) { return pair / 2 * 8 + i; }
  __device__ bool exists(int offset) const { return offset < int(args.classes) - first_column; }

  __device__ float weight(int offset) const {
    return SMOOTHS && exists(offset) ? class_weight(first_column + offset, tensors, args) : 0;
  }

  __device__ void begin_run(u32 new_warp_row, u32 new_run) {
    warp_row = new_warp_row, run = new_run;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      target[r] = args.target_column(tensors.target, row(r)), partials[r] = {};
      if constexpr (!FORWARD) {
        const u64 at = u64(min(row(r), args.rows - 1)) * STATISTICS;
        const auto of = [&](int statistic) { return tensors.grad[at + statistic]; };
        partials[r].row_max = tensors.statistics[at];
        coefficients[r] = Coefficients::of_statistics(of, args.scale.fp32);
      }
    }
  }

  __device__ void end_run() {
#pragma unroll
    for (int r = 0; FORWARD && r < 2; ++r) {
      partials[r].warp_reduce(args.scale);
      if (lane_index() % 4 == 0 && row(r) < args.rows) {
        tensors.partials[u64(run) * args.rows + row(r)] = partials[r];
      }
    }
  }

  // Columns beyond the classes become -inf.
  __device__ void take(Accumulator<TILE_N>& acc, u32 column) {
    first_column = column + lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < PAIRS; ++j) {
      float pair[] = {acc[2 * j], acc[2 * j + 1]};
#pragma unroll
      for (int i = 0; HAS_BIAS && i < 2; ++i) {
        if (exists(offset(j, i))) {
          pair[i] += ld_global<1>(tensors.bias + first_column + offset(j, i))[0];
        }
      }
      logits[j] = Pack<T, 2>::from(pair);
    }
    if (!FORWARD || column + TILE_N <= args.classes) return;
#pragma unroll
    for (int j = 0; j < PAIRS; ++j) {
      const auto own = [&](int i) { return exists(offset(j, i)) ? logits[j][i] : -infinity(); };
      logits[j] = Pack<T, 2>::from({own(0), own(1)});
    }
  }

  __device__ void reduce(int box, int r) {
    const int first = box * BOX_PAIRS + r, end = (box + 1) * BOX_PAIRS;
    Pack<T, 2> pair_max = logits[first];
#pragma unroll
    for (int j = first + 2; j < end; j += 2) pair_max = pair_max.max(logits[j]);
    Partial& running = partials[r];
    const float box_max = fmaxf(fmaxf(pair_max[0], pair_max[1]), -FLOAT_MAX);
    running.raise_max(fmaxf(running.row_max, capped(box_max, args)), args.scale);
    Partial own = {running.row_max};  // a short chain of additions rounds less
#pragma unroll
    for (int j = first; j < end; j += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if ((CAPPED || SMOOTHS) && !exists(offset(j, i))) continue;
        own.add(capped(logits[j][i], args), weight(offset(j, i)), args.scale);
      }
    }
    running.add(own);

    const int wanted = target[r] - first_column;
    if (u32(wanted - box * BOX_COLUMNS) >= BOX_COLUMNS || wanted % 8 > 1) return;
    Pack<T, 2> pair = logits[first];
#pragma unroll
    for (int j = first + 2; j < end; j += 2) pair = wanted / 8 == j / 2 ? logits[j] : pair;
    tensors.statistics[u64(row(r)) * STATISTICS + 2] = capped(wanted % 8 ? pair[1] : pair[0], args);
  }

  __device__ void write_gradient(int box) {
    const u32 buffer = boxes + box % 2 * WARP_ROWS * SWIZZLE_BYTES, lane = lane_index();
    if (lane == 0) tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int group = 0; group < BOX_PAIRS / 4; ++group) {
      u32 words[4];
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        const int j = box * BOX_PAIRS + group * 4 + m, r = m % 2;
        const auto gradient = [&](int i) {
          const bool is_target = target[r] - first_column == offset(j, i);
          return coefficients[r].gradient(logits[j][i], partials[r].row_max, is_target,
                                          weight(offset(j, i)), args);
        };
        const u32 word = Pack<T, 2>::from({gradient(0), gradient(1)}).words[0];
        words[m] = target[r] == args.IGNORED ? 0 : word;
      }
      stmatrix(buffer + swizzled(lane % 16, 2 * group + lane / 16), words);
    }
    fence_proxy_async();
    __syncwarp();
    if (lane == 0) tma_store(out, first_column + box * BOX_COLUMNS, warp_row, 0, buffer);
  }

  __device__ void run_on(int box) {
    if (first_column < 0) return;
    FORWARD ? (reduce(box, 0), reduce(box, 1)) : write_gradient(box);
  }
};

__device__ inline void consume(SharedStorage& smem, Epilogue epilogue, u32 warp) {
  const SmemDescriptor<false> x(shared_address(smem.stages) + warp / 4 * 64 * SWIZZLE_BYTES);
  const SmemDescriptor<false> weight(shared_address(smem.stages) + X_BYTES);
  PipelineState<STAGES> state;
  each_tile(epilogue.args, [&](u32 row, u32 column, u32 run, bool is_first_of_run) {
    Accumulator<TILE_N> acc;
    u32 previous;
    // A stage is released one step late, when its `wgmma`s are known to be done.
    const auto mma_stage = [&](bool accumulate) {
      const u32 bytes = state.stage * STAGE_BYTES;
      smem.pipeline.consumer_wait(state);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < SWIZZLE_BYTES / WGMMA_K_BYTES; ++i) {
        wgmma<T>(acc, x.plus_bytes(bytes).k_step(i), weight.plus_bytes(bytes).k_step(i),
                 accumulate || i > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (accumulate) smem.pipeline.consumer_release(previous);
      previous = state.stage;
      state.advance();
    };
#pragma unroll
    for (int box = 0; box < BOXES; ++box) mma_stage(box > 0), epilogue.run_on(box);
    if (is_first_of_run) {
      if (epilogue.first_column >= 0) epilogue.end_run();
      epilogue.begin_run(row + warp * WARP_ROWS, run);
    }
#pragma unroll 1
    for (u32 k = BOXES; k < epilogue.args.k_tiles; ++k) mma_stage(true);
    wgmma_wait<0>();
    smem.pipeline.consumer_release(previous);
    acc.fence_operands();
    epilogue.take(acc, column);
  });
#pragma unroll
  for (int box = 0; box < BOXES; ++box) epilogue.run_on(box);
  epilogue.end_run();
  if (!FORWARD && lane_index() == 0) tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(CONSUMER_WARPS* WARP + WARPGROUP, 1)
    loss_wgmma(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args,
               const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
               const __grid_constant__ TensorMap out) {
  extern __shared__ SharedStorage memory[];
  SharedStorage& smem = memory[0];
  static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "the host allocates less");
  const u32 warp = warp_uniform(warp_index());
  if (threadIdx.x == 0) smem.pipeline.init(CONSUMER_WARPS);
  __syncthreads();
  cluster_arrive(), cluster_wait();
  pdl_wait();
  if (warp >= CONSUMER_WARPS) {
    setmaxnreg_dec<24>();
    if (threadIdx.x == CONSUMER_WARPS * WARP) produce(smem, args, x, weight);
    __syncwarp();
  } else {
    setmaxnreg_inc<240>();
    consume(smem, {tensors, args, out, shared_address(smem.boxes[warp])}, warp);
  }
  // No block may exit while another can still arrive on its barriers.
  cluster_arrive(), cluster_wait();
}
