// The textbook product on the CUDA cores, for any GPU, dtype and strides. Bound by those cores.
//
// A block takes 64 x 64 elements and each thread 4 x 4, through shared memory. Every KAHAN_K
// products join the result by Kahan's summation, so the error does not grow with K. In float32, a
// tile's outliers are recomputed in float64 where their errors might show.
#include "dots.cuh"
#include "outliers.cuh"

constexpr int TILE = 64, THREADS = 256, TILE_K = 16, KAHAN_K = 8, SIDE = 4;
constexpr int FETCHED = TILE * TILE_K / THREADS, K_THREADS = THREADS / TILE;

struct Tensors {
  const Element *a, *b;
  const Bias* bias;
  Result* out;
};

using Arguments = Gemm;

// Padded, so that lanes with different k write different banks.
using Stage = float[TILE_K][TILE + 4];

// A thread's part in filling a stage. Neighbouring lanes go along the smaller stride.
struct Loader {
  const Element* source;
  i64 step;
  int mn, k;
  bool has_row;
  float values[FETCHED], amax = 0, mean = 0;

  __device__ Loader(const Element* start, const Strides& strides, i64 mn_left) {
    const bool is_k_major = strides.column < strides.row;
    mn = is_k_major ? threadIdx.x / K_THREADS : threadIdx.x % TILE;
    k = is_k_major ? threadIdx.x % K_THREADS : threadIdx.x / TILE;
    step = strides.column;
    has_row = mn < mn_left;
    source = start + mn * strides.row + k * step;
  }

  __device__ void fetch(i64 k_left) {
#pragma unroll
    for (int i = 0; i < FETCHED; ++i) {
      const int below = i * (TILE_K / FETCHED);
      values[i] = has_row && k + below < k_left ? ld_global<1>(source + below * step)[0] : 0;
    }
    source += TILE_K * step;
  }

  // Also gathers the row's statistics.
  __device__ void put(Stage& stage, float inverse_k) {
#pragma unroll
    for (int i = 0; i < FETCHED; ++i) {
      stage[k + i * (TILE_K / FETCHED)][mn] = values[i];
      amax = fmaxf(amax, fabsf(values[i])), mean = fmaf(fabsf(values[i]), inverse_k, mean);
    }
  }

  // The whole block calls this. It leaves the weight of each operand row in `stage[0]`.
  __device__ void put_weights(Stage& stage, float k_size) {
    stage[k][mn] = amax, stage[K_THREADS + k][mn] = mean;
    __syncthreads();
    if (k == 0) {
#pragma unroll
      for (int other = 1; other < K_THREADS; ++other) {
        amax = fmaxf(amax, stage[other][mn]), mean += stage[K_THREADS + other][mn];
      }
      stage[0][mn] = row_weight(amax, mean, k_size);
    }
    __syncthreads();
  }
};

struct Accumulators {
  float result[SIDE][SIDE] = {}, part[SIDE][SIDE] = {};

  __device__ void add(const Stage& a, const Stage& b, int row, int column) {
#pragma unroll
    for (int k = 0; k < TILE_K; ++k) {
      const auto of_a = *reinterpret_cast<const Pack<float, SIDE>*>(&a[k][row]);
      const auto of_b = *reinterpret_cast<const Pack<float, SIDE>*>(&b[k][column]);
#pragma unroll
      for (int n = 0; n < SIDE * SIDE; ++n) {
        float &running = result[n / SIDE][n % SIDE], &sum = part[n / SIDE][n % SIDE];
        sum = fmaf(of_a[n / SIDE], of_b[n % SIDE], sum);
        if (k % KAHAN_K == KAHAN_K - 1) {
          kahan_add(running, sum);
          if (!isfinite(running)) sum = 0;  // or else an infinity would turn into NaN
        }
      }
    }
  }
};

// A bit for each of a thread's outliers. Randomly scaled rows give every tile hundreds, so those
// whose typical value is under half of the warp's largest are left out: their errors cannot show.
__device__ inline u32 outliers(const Accumulators& sums, const float* rows, const float* columns,
                               int row, int column, float k_size) {
  float max_result = 0;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    const float magnitude = fabsf(sums.result[n / SIDE][n % SIDE]);
    if (magnitude <= FLOAT_MAX) max_result = fmaxf(max_result, magnitude);
  }
  const auto of_lane = [](const float* weights) {
    return fmaxf(weights[lane_index()], weights[WARP + lane_index()]);
  };
  const float threshold = outlier_threshold(group_weight(of_lane(rows), of_lane(columns)));
  const float visible = sqrt_approx(warp_max(max_result)) * sqrt_approx(sqrt_approx(k_size) / 2);
  u32 bits = 0;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    bits |= (rows[row + n / SIDE] * columns[column + n % SIDE] > fmaxf(threshold, visible)) << n;
  }
  return bits;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    matmul_tiled(Tensors tensors, const __grid_constant__ Gemm gemm) {
  __shared__ alignas(16) Stage a_stage, b_stage;
  const u32 rows = (gemm.m + TILE - 1) / TILE, columns = (gemm.n + TILE - 1) / TILE;
  const u32 matrix = blockIdx.x / columns / rows;
  const i64 m0 = i64(blockIdx.x / columns % rows) * TILE, n0 = i64(blockIdx.x % columns) * TILE;
  const auto start = [&](const Strides& strides, i64 mn) {
    return gemm.offset(matrix, strides) + mn * strides.row;
  };
  Loader a(tensors.a + start(gemm.a, m0), gemm.a, gemm.m - m0);
  Loader b(tensors.b + start(gemm.b, n0), gemm.b, gemm.n - n0);
  const int row = threadIdx.x / (TILE / SIDE) * SIDE, column = threadIdx.x % (TILE / SIDE) * SIDE;
  const float k_size = gemm.k, inverse_k = rcp_approx(k_size);

  Accumulators sums;
  a.fetch(gemm.k), b.fetch(gemm.k);
  for (i64 k_left = gemm.k; k_left > 0; k_left -= TILE_K) {
    a.put(a_stage, inverse_k), b.put(b_stage, inverse_k);
    __syncthreads();
    a.fetch(k_left - TILE_K), b.fetch(k_left - TILE_K);
    sums.add(a_stage, b_stage, row, column);
    __syncthreads();
  }

  Result* out = tensors.out + start(gemm.out, m0 + row) + (n0 + column) * gemm.out.column;
#pragma unroll
  for (int n = 0; n < SIDE * SIDE; ++n) {
    const int i = n / SIDE, j = n % SIDE;
    if (m0 + row + i < gemm.m && n0 + column + j < gemm.n) {
      store_one(out + i * gemm.out.row + j * gemm.out.column,
                gemm.biased(sums.result[i][j], tensors.bias, m0 + row + i, n0 + column + j));
    }
  }

  if constexpr (is_same<Element, float>) {
    a.put_weights(a_stage, k_size), b.put_weights(b_stage, k_size);
    for_each_bit(outliers(sums, *a_stage, *b_stage, row, column, k_size), [&](u32 lane, u32 n) {
      const int i = __shfl_sync(FULL_MASK, row, lane) + n / SIDE;
      const int j = __shfl_sync(FULL_MASK, column, lane) + n % SIDE;
      const double sum = dot<4>(tensors.a + start(gemm.a, m0 + i),
                                tensors.b + start(gemm.b, n0 + j), gemm, matrix);
      Result* target = out + n / SIDE * gemm.out.row + n % SIDE * gemm.out.column;
      if (lane_index() == lane) store_one(target, gemm.biased(sum, tensors.bias, m0 + i, n0 + j));
    });
  }
}
