// The textbook softmax, for study: one pass over the row for its maximum, one for the sum, one to
// write. Rows that do not stay in cache cost twice the traffic of the one-read kernels.
//
// Settings:
//   REDUCTION   how the threads of a row combine their values
//   PACK        columns per access
//   THREADS     per block
#include <rafters/memory.cuh>
#include <rafters/warp.cuh>

#include "scale.cuh"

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

// Register to register, with no barrier.
template <int LANES = WARP, class Combine>
__device__ float reduce_warp(float value, Combine combine) {
  for (int step = LANES / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  }
  return value;
}

// Within each warp, then across the warps' results: one barrier.
template <class Combine>
__device__ float reduce_shuffle(float value, Combine combine) {
  constexpr int WARPS = THREADS / WARP;
  __shared__ float values[WARPS];
  value = reduce_warp(value, combine);
  if (lane_index() == 0) values[warp_index()] = value;
  __syncthreads();
  return reduce_warp<WARPS>(values[lane_index() % WARPS], combine);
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
  if constexpr (REDUCTION == WARP_PER_ROW) return reduce_warp(value, combine);
  if constexpr (REDUCTION == CUB) return reduce_cub(value, combine);
}

// One pass: `visit(column, pack)` for this thread's packs of the row.
template <class Visit>
__device__ void for_each_pack(const Tensors& tensors, const Row& row, i64 width, Visit visit) {
  constexpr int STEP = ROW_THREADS * PACK;
#pragma unroll 4
  for (i64 column = threadIdx.x % ROW_THREADS * PACK; column < width; column += STEP) {
    visit(column, load<PACK>(tensors.inputs[0] + row.offset(0, column)));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void softmax_three_pass(Tensors tensors,
                                                                            Arguments args) {
  const u64 index = (u64(blockIdx.x) * THREADS + threadIdx.x) / ROW_THREADS;
  if (index >= args.rows) return;
  const Row row(args, index);

  // Pass 1: the maximum.
  float max = -FLOAT_MAX;
  for_each_pack(tensors, row, args.width, [&](i64, Pack<In, PACK> x) {
    for (int i = 0; i < PACK; ++i) max = fmaxf(max, SIGN * x[i]);
  });
  max = reduce(max, [](float a, float b) { return fmaxf(a, b); });

  // Pass 2: the sum. A thread may add millions of terms, so it carries the rounding error (Kahan).
  float sum = 0, lost = 0;
  for_each_pack(tensors, row, args.width, [&](i64, Pack<In, PACK> x) {
    float term = lost;
    for (int i = 0; i < PACK; ++i) term += weight(args.scale, SIGN * x[i], max);
    const float next = sum + term;
    lost = term - (next - sum);
    sum = next;
  });
  sum = reduce(sum, [](float a, float b) { return a + b; });

  // Pass 3: the results.
  const float normaliser = LOG ? logf(sum) : reciprocal(sum);
  for_each_pack(tensors, row, args.width, [&](i64 column, Pack<In, PACK> x) {
    float y[PACK];
    for (int i = 0; i < PACK; ++i) {
      y[i] = LOG ? gap(args.scale, SIGN * x[i], max) - normaliser
                 : weight(args.scale, SIGN * x[i], max) * normaliser;
    }
    store(tensors.output + row.offset(OUTPUT, column), Pack<Out, PACK>::from(y));
  });
}
