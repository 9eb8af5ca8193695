// Zeroes scratch memory. Under PDL, the kernel that needs it is launched while this one runs.
#include <rafters/ptx/sync.cuh>

struct Tensors {
  u64* words;
};

struct Arguments {
  i64 count;
};

extern "C" __global__ void clear_scratch(Tensors tensors, Arguments args) {
  pdl_wait();
  pdl_launch_dependents();
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < args.count) tensors.words[i] = 0;
}
