// Quantisation alone, for groups that no tile holds whole. LANES threads read a group twice, the
// second time from cache.
#include <rafters/memory.cuh>

#include "codes.cuh"

namespace hadamard {
using namespace config;

static_assert(LANES <= WARP || LANES == THREADS, "a group gets part of a warp, or the block");

struct Tensors {
  const Source* source;
  Code* codes;
  float* scales;
};

struct Arguments {
  u64 groups, group_size;
};

}  // namespace hadamard

extern "C" __global__ void __launch_bounds__(config::THREADS)
    hadamard_groups(hadamard::Tensors tensors, hadamard::Arguments arguments) {
  using namespace hadamard;
  const u64 group = u64(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  const u64 size = group < arguments.groups ? arguments.group_size : 0;
  const Source* source = tensors.source + group * size;
  const u64 first = threadIdx.x % LANES * RUN;

  u32 peak = 0;
  for (u64 i = first; i < size; i += LANES * RUN) {
    const auto pack = load<RUN>(source + i);
#pragma unroll
    for (int j = 0; j < RUN; ++j) peak = raised(peak, pack[j]);
  }
  peak = shared_peak<(LANES < WARP ? LANES : WARP)>(peak);
  if constexpr (LANES == THREADS) {
    __shared__ u32 peaks[THREADS / WARP];
    if (lane_index() == 0) peaks[warp_index()] = peak;
    __syncthreads();
    peak = shared_peak<WARP>(peaks[lane_index() % (THREADS / WARP)]);
  }

  const Divisor scale = scale_of<Code, POW2>(peak);
  if (first == 0 && size) tensors.scales[group] = scale.value;
  for (u64 i = first; i < size; i += LANES * RUN) {
    const auto pack = load<RUN>(source + i);
    float quotients[RUN];
#pragma unroll
    for (int j = 0; j < RUN; ++j) quotients[j] = scale.divide(pack[j]);
    store(tensors.codes + group * size + i, encode<Code>(quotients).template get<RUN>(0));
  }
}
