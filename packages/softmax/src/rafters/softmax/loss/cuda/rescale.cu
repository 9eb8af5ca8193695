// Multiplies a contiguous, aligned tensor in place by a number in device memory. If that is 1, as a
// loss's upstream gradient often is, it returns at once. Otherwise it is bound by memory.
#include <rafters/ptx/memory.cuh>

struct Tensors {
  T* x;
  const float* factor;
};

struct Arguments {
  i64 count;
};

template <int N>
__device__ void store_product(T* target, const Pack<T, N>& pack, float factor) {
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = pack[i] * factor;
  st_global(target, Pack<T, N>::from(values));
}

extern "C" __global__ void loss_rescale(Tensors tensors, Arguments args) {
  constexpr int PACK = 16 / sizeof(T);
  pdl_wait();
  const float factor = *tensors.factor;
  if (factor == 1) return;
  const i64 thread = blockIdx.x * blockDim.x + threadIdx.x, end = args.count / PACK * PACK;
  for (i64 i = thread * PACK; i < end; i += gridDim.x * blockDim.x * PACK) {
    store_product(tensors.x + i, ld_global<PACK>(tensors.x + i), factor);
  }
  T* last = tensors.x + end + thread;
  if (end + thread < args.count) store_product(last, ld_global<1>(last), factor);
}
