// The relative position bias: its table in shared memory, and the last sum of its gradient.
#pragma once
#include "operands.cuh"

// Of the block's head. It is indexed by the other token's position less the own token's.
struct Bias {
  static constexpr int WIDTH = 2 * SIZE[COLUMNS] - 1, HEIGHT = 2 * SIZE[MIDDLE] - 1;
  static constexpr int PLANE = HEIGHT * WIDTH, ENTRIES = (2 * SIZE[ROWS] - 1) * PLANE;

  __device__ static float* table(const Operands& arguments) {
    return reinterpret_cast<float*>(shared_memory + arguments.bias_start);
  }

  // By the whole block, before a barrier.
  __device__ static void stage(const Tensors& tensors, const Operands& arguments, int head) {
    if constexpr (BIASED) {
#pragma unroll 2
      for (u32 i = threadIdx.x; i < ENTRIES; i += blockDim.x) {
        const char* entry = tensors.rpb + head * arguments.rpb_head +
                            i / PLANE * arguments.rpb_axes[ROWS] +
                            i / WIDTH % HEIGHT * arguments.rpb_axes[MIDDLE] +
                            i % WIDTH * arguments.rpb_axes[COLUMNS];
        table(arguments)[OWNS_KEYS ? ENTRIES - 1 - i : i] =
            ld_global<1>(reinterpret_cast<const BiasType*>(entry))[0];
      }
    }
  }
};

// By all blocks of a later kernel: a warp for each entry of each head.
__device__ inline void add_bias_parts(const Tensors& tensors, const Operands& arguments) {
  const i64 entries = i64(arguments.heads) * arguments.gqa_group * Bias::ENTRIES;
  const float* parts = reinterpret_cast<const float*>(tensors.drpb_parts);
  for (i64 i = i64(blockIdx.x) * warp_count() + warp_index(); i < entries;
       i += i64(gridDim.x) * warp_count()) {
    float sum = 0;
#pragma unroll 4
    for (int part = lane_index(); part < arguments.drpb_parts; part += WARP) {
      sum += parts[part * entries + i];
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) {
      st_global(reinterpret_cast<BiasType*>(tensors.drpb) + i, Pack<BiasType, 1>::from({sum}));
    }
  }
}
