// Neighborhood attention with a large window: the output and the lse.
//
// Blocks are persistent and warp-specialized, as in FlashAttention-3 (Shah and others). A producer
// warpgroup loads boxes of the caller's tensors and computes their masks, and two consumer
// warpgroups multiply. Bound by the tensor cores at head dim 128, and by the softmax at 64.
#include "consumer.cuh"
#include "producer.cuh"

constexpr int CONSUMER_REGISTERS = BOXES == 1 ? 216 : 224;
constexpr int PRODUCER_REGISTERS = 504 - CONSUMERS * CONSUMER_REGISTERS;

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_large_forward(
    const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments arguments,
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap extra_k,
    const __grid_constant__ TensorMap extra_v) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) char memory[];
  SharedStorage& smem = *reinterpret_cast<SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    if (USES_TMA) prefetch_tensormap(q), prefetch_tensormap(k), prefetch_tensormap(v);
    smem.q_pipeline.init(CONSUMERS * WARPGROUP, WARPGROUP);
    smem.key_mask.init();
    smem.kv_pipeline.init(CONSUMERS * WARPGROUP, WARPGROUP);
  }
  for (auto& stage : smem.queries) stage.clear_spare_rows(arguments.geometry.own);
#pragma unroll 1
  for (auto& stage : smem.stages) stage.clear_spare_rows(arguments.geometry.halo);
  fence_proxy_async();
  fill_suffix_masks(smem.suffix_masks, arguments.geometry);
  smem.bias.init(arguments.geometry, arguments.rpb);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  if (warp_uniform(threadIdx.x / WARPGROUP) == 0) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    Producer{tensors,
             arguments,
             {tensors.q, arguments.q, q},
             {tensors.k, arguments.k, k},
             {tensors.v, arguments.v, v},
             {tensors.extra_k, arguments.extra_k, extra_k},
             {tensors.extra_v, arguments.extra_v, extra_v},
             smem}
        .run();
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer{tensors, arguments, smem}.run();
  }
}
