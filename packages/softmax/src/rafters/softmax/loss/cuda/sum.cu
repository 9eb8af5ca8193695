// Sums the rows' losses and target weights, in float64 and in a fixed order. Several blocks leave a
// pair of sums each, and a single one writes the results. Bound by latency.
#include <rafters/rows/reduce.cuh>

struct Tensors {
  const float2* terms;
  float2* parts;
  float *loss, *total_weight;
};

struct Arguments {
  u32 count, is_mean;
};

extern "C" __global__ void __launch_bounds__(1024) loss_sum(Tensors tensors, Arguments args) {
  __shared__ double2 of_warps[WARP];
  pdl_wait();
  pdl_launch_dependents();
  double2 sums = {};
#pragma unroll 8
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += gridDim.x * blockDim.x) {
    const float2 term = tensors.terms[i];
    sums.x += term.x, sums.y += term.y;
  }
  sums = {warp_sum(sums.x), warp_sum(sums.y)};
  if (lane_index() == 0) of_warps[warp_index()] = sums;
  __syncthreads();
  if (warp_index() > 0) return;
  sums = {warp_sum(of_warps[lane_index()].x), warp_sum(of_warps[lane_index()].y)};
  if (lane_index() > 0) return;
  if (tensors.parts) {
    tensors.parts[blockIdx.x] = {float(sums.x), float(sums.y)};
  } else {
    *tensors.loss = args.is_mean ? sums.x / sums.y : sums.x, *tensors.total_weight = sums.y;
  }
}
