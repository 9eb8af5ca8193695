// The textbook softmax, for study: one pass over the row for its maximum, one for the sum, one to
// write. Rows that do not stay in cache cost twice the traffic of the one-read kernels. REDUCTION
// says how the threads of a row combine their values.
#include <rafters/ptx/memory.cuh>

#include "arguments.cuh"

#ifdef RAFTERS_USES_CCCL
#include <cub/block/block_reduce.cuh>
#endif

enum { TREE, SHUFFLE, WARP_PER_ROW, CUB };

constexpr int ROW_THREADS = REDUCTION == WARP_PER_ROW ? WARP : THREADS;

// Halves the live threads at each step, with a barrier between steps.
template <class Combine>
__device__ float reduce_tree(float value, Combine combine) {
  __shared__ float values[THREADS];
  values[threadIdx.x] = value;
  __syncthreads();
  for (int half = THREADS / 2; half > 0; half /= 2) {
    const int i = threadIdx.x;
    if (i < half) values[i] = combine(values[i], values[i + half]);
    __syncthreads();
  }
  return values[0];
}

// Shuffles within each warp, then across the warps' results: one barrier.
template <class Combine>
__device__ float reduce_shuffle(float value, Combine combine) {
  constexpr int WARPS = THREADS / WARP;
  __shared__ float values[WARPS];
  value = warp_reduce(value, combine);
  if (lane_index() == 0) values[warp_index()] = value;
  __syncthreads();
  return warp_reduce<WARPS>(values[lane_index() % WARPS], combine);
}

#ifdef RAFTERS_USES_CCCL
template <class Combine>
__device__ float reduce_cub(float value, Combine combine) {
  using BlockReduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ float result;
  value = BlockReduce(storage).Reduce(value, combine);
  if (threadIdx.x == 0) result = value;
  __syncthreads();
  return result;
}
#endif

// Each `Combine` gets its own shared memory, so two reductions need no barrier between them.
template <class Combine>
__device__ float reduce(float value, Combine combine) {
  if constexpr (REDUCTION == TREE) return reduce_tree(value, combine);
  if constexpr (REDUCTION == SHUFFLE) return reduce_shuffle(value, combine);
  if constexpr (REDUCTION == WARP_PER_ROW) return warp_reduce(value, combine);
  if constexpr (REDUCTION == CUB) return reduce_cub(value, combine);
}

// One pass: `visit(column, pack)` for this thread's packs of the row.
template <class Visit>
__device__ void for_each_pack(const Tensors& tensors, const Row& row, i64 width, Visit visit) {
  constexpr int STEP = ROW_THREADS * PACK;
#pragma unroll 4
  for (i64 column = threadIdx.x % ROW_THREADS * PACK; column < width; column += STEP) {
    visit(column, ld_global<PACK>(tensors.inputs[0] + row.offset(0, column)));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void softmax_three_pass(Tensors tensors,
                                                                            Arguments args) {
  const u64 index = (u64(blockIdx.x) * THREADS + threadIdx.x) / ROW_THREADS;
  if (index >= args.rows) return;
  const Row row(args, index);

  // Pass 1: the maximum.
  float row_max = -FLOAT_MAX;
  for_each_pack(tensors, row, args.width, [&](i64, Pack<In, PACK> x) {
    for (int i = 0; i < PACK; ++i) row_max = fmaxf(row_max, SIGN * x[i]);
  });
  row_max = reduce(row_max, [](float a, float b) { return fmaxf(a, b); });

  // Pass 2: the sum. A thread may add millions of terms, so it carries the rounding error (Kahan).
  float row_sum = 0, error = 0;
  for_each_pack(tensors, row, args.width, [&](i64, Pack<In, PACK> x) {
    float term = error;
    for (int i = 0; i < PACK; ++i) term += args.scale.exp_shifted(SIGN * x[i], row_max);
    const float next = row_sum + term;
    error = term - (next - row_sum);
    row_sum = next;
  });
  row_sum = reduce(row_sum, [](float a, float b) { return a + b; });

  // Pass 3: the results.
  const float normalizer = LOG ? logf(row_sum) : rcp_approx(row_sum);
  for_each_pack(tensors, row, args.width, [&](i64 column, Pack<In, PACK> x) {
    float y[PACK];
    for (int i = 0; i < PACK; ++i) {
      y[i] = LOG ? args.scale.shifted(SIGN * x[i], row_max) - normalizer
                 : args.scale.exp_shifted(SIGN * x[i], row_max) * normalizer;
    }
    st_global(tensors.output + row.offset(OUTPUT, column), Pack<Out, PACK>::from(y));
  });
}
