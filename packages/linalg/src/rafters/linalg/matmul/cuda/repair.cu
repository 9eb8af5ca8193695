// Sums in float64 each element that wgmma.cu left NaN, and the leaders. All others keep their bits.
//
// Unless the verdict names any, it ends after reading that. Otherwise each warp searches one tile
// at a time. It sums a few elements by itself, and leaves a tile with more to the whole block. If
// much of the result is spoilt, the blocks take whole panels instead.
#include "dots.cuh"
#include "panel.cuh"
#include "verdict.cuh"

namespace matmul {

struct Tensors {
  const float *a, *b;
  float* out;
  char* scratch;
};

struct Arguments {
  Product product;
  i64 tiles, panels, many_tiles;  // from that many spoilt tiles on, panels are faster
  Places places;
};

struct Wanted {
  bool has_nans, has_leaders;
  float lead;
};

// Both searches give each lane a column of the tile, and return a bit for each row.
__device__ inline u32 find_nans(const float* out, const Product& product, Corner corner) {
  const i64 column = corner.column + lane_index(), rows = product.rows - corner.row;
  out += product.batch.offset(u32(corner.matrix), product.out) + corner.row * product.out.line +
         column * product.out.step;
  u32 found = 0;
#pragma unroll
  for (int row = 0; row < TILE; ++row) {
    const bool inside = row < rows && column < product.columns;
    found |= u32(isnan(inside ? out[row * product.out.line] : 0)) << row;
  }
  return found;
}

__device__ inline u32 find_leaders(const char* scratch, const Arguments& arguments, Corner corner,
                                   float lead) {
  const Product& product = arguments.product;
  const auto size = [&](const Places::Scales& scales, i64 first, i64 end) {
    const i64 line = first + lane_index();
    return line < end ? scales.of(scratch, product, corner.matrix)[line].size : 0;
  };
  const float row = size(arguments.places.rows, corner.row, product.rows);
  const float column = size(arguments.places.columns, corner.column, product.columns);
  u32 found = 0;
  if (warp_max(row) * warp_max(column) > lead) {
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
      found |= u32(__shfl_sync(ALL_LANES, row, i) * column > lead) << i;
    }
  }
  return found;
}

__device__ inline u32 find(const Tensors& tensors, const Arguments& arguments, Corner corner,
                           Wanted wanted) {
  return (wanted.has_nans ? find_nans(tensors.out, arguments.product, corner) : 0) |
         (wanted.has_leaders ? find_leaders(tensors.scratch, arguments, corner, wanted.lead) : 0);
}

// From what a search found to a bit for each of this thread's values.
__device__ inline u32 own_values(u32 found) {
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    own |= (__shfl_sync(ALL_LANES, found, Corner{}.column_of(i)) >> Corner{}.row_of(i) & 1) << i;
  }
  return own;
}

__device__ inline void repair_few(const Tensors& tensors, const Product& product, Corner corner,
                                  u32 found) {
  const auto start = [&](const Strides& strides, i64 line) {
    return product.batch.offset(u32(corner.matrix), strides) + line * strides.line;
  };
  each_bit(found, [&](u32 lane, u32 bit) {
    const i64 row = corner.row + bit, column = corner.column + lane;
    const float sum =
        dot<32>(tensors.a + start(product.a, row), tensors.b + start(product.b, column), product);
    if (lane_index() == 0) tensors.out[start(product.out, row) + column * product.out.step] = sum;
  });
}

// Neighbouring tiles go to different blocks: a bad line spoils a whole row or column of them.
__device__ inline void repair_tiles(const Tensors& tensors, const Arguments& arguments,
                                    Wanted wanted) {
  const Product& product = arguments.product;
  __shared__ u32 left_over[WARPS][WARP];
  for (i64 first = blockIdx.x; first < arguments.tiles; first += WARPS * gridDim.x) {
    u32 left = 0;
    if (const i64 own = first + warp_index() * gridDim.x; own < arguments.tiles) {
      const Corner corner = corner_of(own, product);
      const u32 found = find(tensors, arguments, corner, wanted);
      if (__reduce_add_sync(ALL_LANES, __popc(found)) <= TILE_WORK) {
        repair_few(tensors, product, corner, found);
      } else {
        left = own_values(found);
      }
    }
    left_over[warp_index()][lane_index()] = left;
    if (!__syncthreads_or(left)) continue;
#pragma unroll 1
    for (int warp = 0; warp < WARPS; ++warp) {
      left = left_over[warp][lane_index()];
      if (!__any_sync(ALL_LANES, left)) continue;
      const Corner corner = corner_of(first + warp * gridDim.x, product);
      double sums[VALUES] = {};
      sum_slice<WARPS>(sums, tensors.a, tensors.b, product, corner, warp_index());
      float share[VALUES / WARPS];
      add_slices<WARPS>(share, sums);
      store_values(tensors.out, product, corner, warp_index() * VALUES / WARPS, share, left);
      __syncthreads();
    }
    __syncthreads();
  }
}

__device__ inline void repair_panels(const Tensors& tensors, const Arguments& arguments,
                                     Wanted wanted) {
  const Product& product = arguments.product;
  __shared__ u32 own[WIDTH][WARPS * WARP];  // the sums leave no registers
  for (u32 number = blockIdx.x; number < arguments.panels; number += gridDim.x) {
    const Corner panel = panel_of(number, product);
    u32 any = 0;
#pragma unroll 1
    for (int i = 0; i < WIDTH; ++i) {
      any |= own[i][threadIdx.x] = own_values(find(tensors, arguments, tile_in(panel, i), wanted));
    }
    if (!__syncthreads_or(any)) continue;
    double sums[WIDTH][VALUES] = {};
    sum_panel(sums, tensors.a, tensors.b, product, panel);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      store_values(tensors.out, product, tile_in(panel, i), 0, sums[i], own[i][threadIdx.x]);
    }
  }
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(matmul::WARPS* rafters::WARP, 1)
    matmul_repair(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  const Verdict& verdict = arguments.places.verdict(tensors.scratch);

  release_next_kernel();
  await_previous_kernel();
  const u32 work = verdict.work;
  const float largest = __uint_as_float(verdict.largest_of_groups[lane_index()]);
  const float lead = lead_over(largest);
  const Wanted wanted = {work > 0, warp_max(largest) > lead, lead};
  if (work / TILE_WORK >= arguments.many_tiles) {
    repair_panels(tensors, arguments, wanted);
  } else if (wanted.has_nans || wanted.has_leaders) {
    repair_tiles(tensors, arguments, wanted);
  }
}
