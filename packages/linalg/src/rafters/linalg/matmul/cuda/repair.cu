// Recomputes in float64 each element that a product of parts left NaN, and each outlier. The
// rest keep their bits.
//
// Usually `RepairInfo` shows that there is none, and the kernel ends at once. Otherwise each warp
// searches one tile at a time. It computes a few elements by itself, and leaves a tile with more to
// the whole block. If much of the result needs repair, the blocks take whole panels instead.
#include "dots.cuh"
#include "float32_tensors.cuh"
#include "panel.cuh"
#include "repair_info.cuh"

struct Arguments {
  Gemm gemm;
  i64 tiles, panels, many_tiles;  // from that many bad tiles on, panels are faster
  i64 bf16x6_blocks, repaired_offset;
  ScratchLayout layout;
};

__device__ inline Output output_of(const Tensors& tensors, const Arguments& arguments) {
  return {tensors.out, tensors.bias,
          reinterpret_cast<double*>(tensors.out + arguments.repaired_offset)};
}

struct Targets {
  bool in_results, in_weights;  // where there is something to find
  float threshold, largest;     // the weight and the magnitude that need no repair
};

// Both searches give each lane a column of the tile, and return a bit for each row.
__device__ inline u32 find_in_results(const float* out, const Gemm& gemm, TileCoord coord,
                                      float largest) {
  const i64 column = coord.column + lane_index(), rows = gemm.m - coord.row;
  out += gemm.offset(u32(coord.matrix), gemm.out) + coord.row * gemm.out.row +
         column * gemm.out.column;
  u32 found = 0;
#pragma unroll
  for (int row = 0; row < TILE; ++row) {
    const bool inside = row < rows && column < gemm.n;
    found |= u32(!(fabsf(inside ? out[row * gemm.out.row] : 0) <= largest)) << row;
  }
  return found;
}

__device__ inline u32 find_in_weights(char* scratch, const Arguments& arguments, TileCoord coord,
                                      float threshold) {
  const Gemm& gemm = arguments.gemm;
  const auto weight = [&](const ScratchLayout::Scales& scales, i64 first, i64 end) {
    const i64 mn = first + lane_index();
    return mn < end ? scales.of(scratch, gemm, coord.matrix)[mn].weight : 0;
  };
  const float row = weight(arguments.layout.rows, coord.row, gemm.m);
  const float column = weight(arguments.layout.columns, coord.column, gemm.n);
  u32 found = 0;
  if (warp_max(row) * warp_max(column) > threshold) {
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
      found |= u32(__shfl_sync(FULL_MASK, row, i) * column > threshold) << i;
    }
  }
  return found;
}

__device__ inline u32 find(const Tensors& tensors, const Arguments& arguments, TileCoord coord,
                           Targets targets) {
  return (targets.in_results ? find_in_results(tensors.out, arguments.gemm, coord, targets.largest)
                             : 0) |
         (targets.in_weights ? find_in_weights(tensors.scratch, arguments, coord, targets.threshold)
                             : 0);
}

// Converts a search's result into a bit for each of this thread's accumulator values.
__device__ inline u32 own_values(u32 found) {
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    own |= (__shfl_sync(FULL_MASK, found, TileCoord{}.column_of(i)) >> TileCoord{}.row_of(i) & 1)
           << i;
  }
  return own;
}

__device__ inline void repair_few(const Tensors& tensors, const Arguments& arguments,
                                  TileCoord coord, u32 found) {
  const Gemm& gemm = arguments.gemm;
  const auto start = [&](const Strides& strides, i64 mn) {
    return gemm.offset(u32(coord.matrix), strides) + mn * strides.row;
  };
  for_each_bit(found, [&](u32 lane, u32 bit) {
    const i64 row = coord.row + bit, column = coord.column + lane;
    const double sum = dot<32>(tensors.a + start(gemm.a, row), tensors.b + start(gemm.b, column),
                               gemm, coord.matrix);
    const i64 offset = Output::offset(gemm, coord.matrix, row, column);
    if (lane_index() == 0) output_of(tensors, arguments).store(gemm, offset, row, column, sum);
  });
}

// Neighbouring tiles go to different blocks, as one bad operand row affects a whole row or column
// of them.
__device__ inline void repair_tiles(const Tensors& tensors, const Arguments& arguments,
                                    Targets targets) {
  const Gemm& gemm = arguments.gemm;
  __shared__ u32 left_over[WARPS][WARP];
  for (i64 first = blockIdx.x; first < arguments.tiles; first += WARPS * gridDim.x) {
    u32 left = 0;
    if (const i64 own = first + warp_index() * gridDim.x; own < arguments.tiles) {
      const TileCoord coord = tile_coord(own, gemm);
      const u32 found = find(tensors, arguments, coord, targets);
      if (__reduce_add_sync(FULL_MASK, __popc(found)) <= TILE_WORK) {
        repair_few(tensors, arguments, coord, found);
      } else {
        left = own_values(found);
      }
    }
    left_over[warp_index()][lane_index()] = left;
    if (!__syncthreads_or(left)) continue;
#pragma unroll 1
    for (int warp = 0; warp < WARPS; ++warp) {
      left = left_over[warp][lane_index()];
      if (!__any_sync(FULL_MASK, left)) continue;
      const TileCoord coord = tile_coord(first + warp * gridDim.x, gemm);
      double sums[VALUES] = {};
      accumulate_tile<WARPS>(sums, tensors.a, tensors.b, gemm, coord, warp_index());
      double results[VALUES / WARPS];
      reduce_in_block<WARPS>(results, sums);
      store_values(output_of(tensors, arguments), gemm, coord, warp_index() * VALUES / WARPS,
                   results, left);
      __syncthreads();
    }
    __syncthreads();
  }
}

__device__ inline void repair_panels(const Tensors& tensors, const Arguments& arguments,
                                     Targets targets) {
  const Gemm& gemm = arguments.gemm;
  __shared__ u32 own[WIDTH][THREADS];  // the accumulators leave no registers
  for (u32 number = blockIdx.x; number < arguments.panels; number += gridDim.x) {
    const TileCoord panel = panel_of(number, gemm);
    u32 any = 0;
#pragma unroll 1
    for (int i = 0; i < WIDTH; ++i) {
      any |= own[i][threadIdx.x] = own_values(find(tensors, arguments, tile_in(panel, i), targets));
    }
    if (!__syncthreads_or(any)) continue;
    double sums[WIDTH][VALUES] = {};
    accumulate_panel(sums, tensors.a, tensors.b, gemm, panel);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      store_values(output_of(tensors, arguments), gemm, tile_in(panel, i), 0, sums[i],
                   own[i][threadIdx.x]);
    }
  }
}

// What the `RepairInfo`s add up to. Each lane holds one group's weight. The whole block calls this.
struct Summary {
  u32 group_weight = 0, work = 0, peak = 0;

  __device__ Summary(char* scratch, const Arguments& arguments) {
    __shared__ RepairInfo of_warps[WARPS];
    const RepairInfo* infos = &arguments.layout.repair_info(scratch);
    // If a product of float16 parts has run:
    if (arguments.layout.takeover_work || !arguments.bf16x6_blocks) {
      add(*infos++);
      if (!arguments.layout.is_taken_over(scratch)) return;
      group_weight = work = peak = 0;
    }
#pragma unroll 8
    for (u32 i = warp_index(); i < u32(arguments.bf16x6_blocks); i += WARPS) add(infos[i]);
    RepairInfo& own = of_warps[warp_index()];
    own.group_weights[lane_index()] = group_weight;
    if (lane_index() == 0) own.work = work, own.peak = peak;
    __syncthreads();
    work = 0;
#pragma unroll
    for (const RepairInfo& info : of_warps) add(info);
  }

  __device__ void add(const RepairInfo& info) {
    group_weight = max(group_weight, info.group_weights[lane_index()]);
    work += info.work, peak = max(peak, info.peak);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    matmul_repair(Tensors tensors, const __grid_constant__ Arguments arguments) {
  pdl_launch_dependents();
  pdl_wait();
  const Summary summary(tensors.scratch, arguments);
  const float group_weight = __uint_as_float(summary.group_weight);
  const float threshold = outlier_threshold(group_weight);
  const bool has_peaks = __uint_as_float(summary.peak) > threshold;
  const Targets targets = {summary.work > 0 || has_peaks, warp_max(group_weight) > threshold,
                           threshold, has_peaks ? threshold * threshold : infinity()};
  if (summary.work / TILE_WORK >= arguments.many_tiles) {
    repair_panels(tensors, arguments, targets);
  } else if (targets.in_results || targets.in_weights) {
    repair_tiles(tensors, arguments, targets);
  }
}
