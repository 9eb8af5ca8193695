// The plain product on the CUDA cores, for any GPU, dtype and strides.
//
// A block takes 64 x 64 elements and each thread 4 x 4, through shared memory. Sums of CARRY_DEPTH
// products are carried to the total, so the error does not grow with the depth. The CUDA cores
// bound it. In float32, a tile's leaders are summed again where their errors might show.
#include "dots.cuh"
#include "leaders.cuh"

namespace matmul {

constexpr int TILE = 64, THREADS = 256, DEPTH = 16, CARRY_DEPTH = 8, SIDE = 4;
constexpr int FETCHED = TILE * DEPTH / THREADS, LINE_LANES = THREADS / TILE;

struct Tensors {
  const Element *a, *b;
  Element* out;
};

// Padded, so that the lanes which go down its depth write different banks.
using Stage = float[DEPTH][TILE + 4];

// A thread's part in filling a stage. Neighbouring lanes go the way of the smaller stride.
struct Fetcher {
  const Element* source;
  i64 step;
  int line, k;
  bool has_line;
  float values[FETCHED], peak = 0, mean = 0;

  __device__ Fetcher(const Element* corner, const Strides& strides, i64 lines_left) {
    const bool along_lines = strides.step < strides.line;
    line = along_lines ? threadIdx.x / LINE_LANES : threadIdx.x % TILE;
    k = along_lines ? threadIdx.x % LINE_LANES : threadIdx.x / TILE;
    step = strides.step;
    has_line = line < lines_left;
    source = corner + line * strides.line + k * step;
  }

  __device__ void fetch(i64 depth_left) {
#pragma unroll
    for (int i = 0; i < FETCHED; ++i) {
      const int below = i * (DEPTH / FETCHED);
      values[i] = has_line && k + below < depth_left ? load<1>(source + below * step)[0] : 0;
    }
    source += DEPTH * step;
  }

  // `weight` is one over the depth.
  __device__ void put(Stage& stage, float weight) {
#pragma unroll
    for (int i = 0; i < FETCHED; ++i) {
      stage[k + i * (DEPTH / FETCHED)][line] = values[i];
      peak = fmaxf(peak, fabsf(values[i])), mean = fmaf(fabsf(values[i]), weight, mean);
    }
  }

  // The whole block calls it. It leaves the size of each line in the stage's first row.
  __device__ void put_sizes(Stage& stage, float depth) {
    stage[k][line] = peak, stage[LINE_LANES + k][line] = mean;
    __syncthreads();
    if (k == 0) {
#pragma unroll
      for (int other = 1; other < LINE_LANES; ++other) {
        peak = fmaxf(peak, stage[other][line]), mean += stage[LINE_LANES + other][line];
      }
      stage[0][line] = line_size(peak, mean, depth);
    }
    __syncthreads();
  }
};

struct Sums {
  float total[SIDE][SIDE] = {}, part[SIDE][SIDE] = {};

  __device__ void add(const Stage& a, const Stage& b, int row, int column) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const auto of_a = *reinterpret_cast<const Pack<float, SIDE>*>(&a[k][row]);
      const auto of_b = *reinterpret_cast<const Pack<float, SIDE>*>(&b[k][column]);
#pragma unroll
      for (int n = 0; n < SIDE * SIDE; ++n) {
        float &whole = total[n / SIDE][n % SIDE], &sum = part[n / SIDE][n % SIDE];
        sum = fmaf(of_a[n / SIDE], of_b[n % SIDE], sum);
        if (k % CARRY_DEPTH == CARRY_DEPTH - 1) {
          carry(whole, sum);
          if (!isfinite(whole)) sum = 0;  // or else an infinity would turn into NaN
        }
      }
    }
  }
};

// A bit for each of a thread's leaders. Random scales give every tile hundreds, so those are left
// out whose typical value is under half of the warp's largest: their errors cannot show.
__device__ inline u32 leaders(const Sums& sums, const float* rows, const float* columns, int row,
                              int column, float depth) {
  float largest = 0;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    const float magnitude = fabsf(sums.total[n / SIDE][n % SIDE]);
    if (magnitude <= FLOAT_MAX) largest = fmaxf(largest, magnitude);
  }
  const auto of_lane = [](const float* sizes) {
    return fmaxf(sizes[lane_index()], sizes[WARP + lane_index()]);
  };
  const float lead = lead_over(largest_of_group(of_lane(rows), of_lane(columns)));
  const float showing = rough_root(warp_max(largest)) * rough_root(rough_root(depth) / 2);
  u32 bits = 0;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    bits |= (rows[row + n / SIDE] * columns[column + n % SIDE] > fmaxf(lead, showing)) << n;
  }
  return bits;
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(matmul::THREADS)
    matmul_tiled(matmul::Tensors tensors, const __grid_constant__ matmul::Product product) {
  using namespace matmul;
  __shared__ alignas(16) Stage a_stage, b_stage;
  const u32 rows = (product.rows + TILE - 1) / TILE, columns = (product.columns + TILE - 1) / TILE;
  const u32 matrix = blockIdx.x / columns / rows;
  const i64 top = i64(blockIdx.x / columns % rows) * TILE, left = i64(blockIdx.x % columns) * TILE;
  const auto corner = [&](const Strides& strides, i64 line) {
    return product.batch.offset(matrix, strides) + line * strides.line;
  };
  Fetcher a(tensors.a + corner(product.a, top), product.a, product.rows - top);
  Fetcher b(tensors.b + corner(product.b, left), product.b, product.columns - left);
  const int row = threadIdx.x / (TILE / SIDE) * SIDE, column = threadIdx.x % (TILE / SIDE) * SIDE;
  const float depth = product.depth, weight = reciprocal(depth);

  Sums sums;
  a.fetch(product.depth), b.fetch(product.depth);
  for (i64 depth_left = product.depth; depth_left > 0; depth_left -= DEPTH) {
    a.put(a_stage, weight), b.put(b_stage, weight);
    __syncthreads();
    a.fetch(depth_left - DEPTH), b.fetch(depth_left - DEPTH);
    sums.add(a_stage, b_stage, row, column);
    __syncthreads();
  }

  Element* out = tensors.out + corner(product.out, top + row) + (left + column) * product.out.step;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    const int i = n / SIDE, j = n % SIDE;
    if (top + row + i < product.rows && left + column + j < product.columns) {
      store_one(out + i * product.out.line + j * product.out.step, sums.total[i][j]);
    }
  }

  if constexpr (is_same<Element, float>) {
    a.put_sizes(a_stage, depth), b.put_sizes(b_stage, depth);
    each_bit(leaders(sums, *a_stage, *b_stage, row, column, depth), [&](u32 lane, u32 n) {
      const int i = __shfl_sync(ALL_LANES, row, lane) + n / SIDE;
      const int j = __shfl_sync(ALL_LANES, column, lane) + n % SIDE;
      const float sum = dot<4>(tensors.a + corner(product.a, top + i),
                               tensors.b + corner(product.b, left + j), product);
      Element* target = out + n / SIDE * product.out.line + n % SIDE * product.out.step;
      if (lane_index() == lane) store_one(target, sum);
    });
  }
}
