// Neighborhood attention with a large window: the output and the lse.
//
// A block stays on its SM and takes job after job. Its loop is that of FlashAttention-3 (Shah and
// others), over boxes that the copy engine reads from the caller's tensors. The tensor cores bound
// it at head dim 128, and the softmax at 64.
#include "consumer.cuh"
#include "producer.cuh"

constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int CONSUMER_REGISTERS = D == 64 ? 216 : 224;
constexpr int PRODUCER_REGISTERS = 504 - CONSUMERS * CONSUMER_REGISTERS;

// The rows that a tile does not fill stay 0.
template <int BYTES>
__device__ void clear_spare_rows(char (&boxes)[BOXES][BYTES], int tokens) {
#pragma unroll 1
  for (u32 i = tokens * BOX_ROW_BYTES + threadIdx.x * 16; i < BYTES; i += THREADS * 16) {
    for (char* box : boxes) *reinterpret_cast<uint4*>(box + i) = {};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention_large_forward(
    const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments arguments,
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap more_k,
    const __grid_constant__ TensorMap more_v) {
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    prefetch(q), prefetch(k), prefetch(v);
    shared.query_ring.init(CONSUMERS * WARPGROUP, WARPGROUP);
    shared.key_ring.init(CONSUMERS * WARPGROUP, WARPGROUP);
  }
  for (auto& stage : shared.queries) clear_spare_rows(stage, arguments.queries);
#pragma unroll 1
  for (auto& stage : shared.stages) clear_spare_rows(stage, arguments.keys);
  publish_shared();
  tabulate_key_sets(shared, arguments);
  __syncthreads();
  await_previous_kernel();
  release_next_kernel();
  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    Producer{arguments, {q, k, v, more_k, more_v}, tensors.tickets, shared}.run();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{tensors, arguments, shared}.run();
  }
}
