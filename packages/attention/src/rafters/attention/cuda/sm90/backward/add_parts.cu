// Adds the partial sums of the extra keys' and values' gradients, in a fixed order. A thread takes
// four elements of each. Bound by the latency of its loads.
#include <rafters/ptx/memory.cuh>

struct Tensors {
  const float* parts[2];  // [parts, size]
  T* gradients[2];
};

struct Arguments {
  i64 size;
  int parts;
};

extern "C" __global__ void attention_add_parts(Tensors tensors, Arguments arguments) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  if (first >= arguments.size) return;
  float sums[2][4] = {};
#pragma unroll 8
  for (int part = 0; part < arguments.parts; ++part) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto terms = ld_global<4>(tensors.parts[which] + part * arguments.size + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[which][i] += terms[i];
    }
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    st_global(tensors.gradients[which] + first, Pack<T, 4>::from(sums[which]));
  }
}
