// Quantisation alone, for groups that no tile holds whole. LANES threads read a group twice, the
// second time from cache. Bound by memory.
#include <rafters/ptx/memory.cuh>

#include "codes.cuh"

static_assert(LANES <= WARP || LANES == THREADS, "a group gets part of a warp, or the block");

struct Tensors {
  const Source* source;
  Code* codes;
  float* scales;
};

struct Arguments {
  u64 groups, group_size;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    hadamard_groups(Tensors tensors, Arguments arguments) {
  const u64 group = u64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  const u64 size = group < arguments.groups ? arguments.group_size : 0;
  const Source* source = tensors.source + group * size;
  const u64 first = threadIdx.x % LANES * PACK;

  u32 amax = 0;
  for (u64 i = first; i < size; i += LANES * PACK) {
    const auto pack = ld_global<PACK>(source + i);
#pragma unroll
    for (int j = 0; j < PACK; ++j) amax = max_magnitude(amax, pack[j]);
  }
  amax = warp_max<(LANES < WARP ? LANES : WARP)>(amax);
  if constexpr (LANES == THREADS) {
    __shared__ u32 amaxes[THREADS / WARP];
    if (lane_index() == 0) amaxes[warp_index()] = amax;
    __syncthreads();
    amax = warp_max<WARP>(amaxes[lane_index() % (THREADS / WARP)]);
  }

  const Divisor scale = scale_of<Code, POW2>(amax);
  if (first == 0 && size) tensors.scales[group] = scale.value;
  for (u64 i = first; i < size; i += LANES * PACK) {
    const auto pack = ld_global<PACK>(source + i);
    float quotients[PACK];
#pragma unroll
    for (int j = 0; j < PACK; ++j) quotients[j] = scale.divide(pack[j]);
    st_global(tensors.codes + group * size + i, encode<Code>(quotients).template get<PACK>(0));
  }
}
