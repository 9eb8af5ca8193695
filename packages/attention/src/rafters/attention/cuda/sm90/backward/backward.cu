// The gradients of neighborhood attention with a large window, one pass for each launch: dQ, then
// (OWNS_KEYS) dK and dV, then (OWNS_EXTRA) those of any extra keys and values.
//
// Each element is summed by one warpgroup in a fixed order, and no block waits for another. That
// costs seven products where a single pass with atomics takes five. Blocks are persistent and
// warp-specialized, as the forward's are. Bound by the power limit at head dim 128, and by the
// instructions between the products at 64.
#include "consumer.cuh"
#include "producer.cuh"

constexpr int CONSUMER_REGISTERS = 224;
constexpr int PRODUCER_REGISTERS = 504 - CONSUMERS * CONSUMER_REGISTERS;

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_large_backward(
    const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments arguments,
    const __grid_constant__ TensorMap own0, const __grid_constant__ TensorMap own1,
    const __grid_constant__ TensorMap halo0, const __grid_constant__ TensorMap halo1,
    const __grid_constant__ TensorMap extra0, const __grid_constant__ TensorMap extra1,
    const __grid_constant__ TensorMap out) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) char memory[];
  SharedStorage& smem = *reinterpret_cast<SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    if constexpr (USES_TMA) {
      prefetch_tensormap(own0), prefetch_tensormap(own1);
      prefetch_tensormap(halo0), prefetch_tensormap(halo1);
    }
    smem.own_pipeline.init(CONSUMERS * WARPGROUP, WARPGROUP);
    smem.key_mask.init();
    smem.halo_pipeline.init(CONSUMERS * WARPGROUP, WARPGROUP);
  }
  // An own tile's spare rows need no zeros: they reach only results that are not stored.
#pragma unroll 1
  for (auto& stage : smem.stages) {
    for (auto& tile : stage.halo) tile.clear_spare_rows(arguments.geometry.halo);
  }
  fence_proxy_async();
  fill_suffix_masks(smem.suffix_masks, arguments.geometry);
  smem.bias.init(arguments.geometry, arguments.rpb);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if (warp_uniform(threadIdx.x / WARPGROUP) == 0) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    Producer{
        tensors,
        arguments,
        {{tensors.own[0], arguments.own[0], own0}, {tensors.own[1], arguments.own[1], own1}},
        {{tensors.halo[0], arguments.halo[0], halo0}, {tensors.halo[1], arguments.halo[1], halo1}},
        {{tensors.extra[0], arguments.extra[0], extra0},
         {tensors.extra[1], arguments.extra[1], extra1}},
        {tensors.out, arguments.out, out},
        smem}
        .run();
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer{tensors, arguments, smem}.run();
  }
}
