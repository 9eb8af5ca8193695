// Adds a gradient's partial sums in a fixed order, an element in each thread. Bound by the latency
// of its loads.
#include <rafters/ptx/memory.cuh>

struct Tensors {
  const float* parts;  // [parts, size]
  T* gradient;
};

struct Arguments {
  i64 size;
  int parts;
};

extern "C" __global__ void attention_add_parts(Tensors tensors, Arguments arguments) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= arguments.size) return;
  float sum = 0;
#pragma unroll 16
  for (int part = 0; part < arguments.parts; ++part) {
    sum += ld_global<1>(tensors.parts + part * arguments.size + index)[0];
  }
  st_global(tensors.gradient + index, Pack<T, 1>::from({sum}));
}
