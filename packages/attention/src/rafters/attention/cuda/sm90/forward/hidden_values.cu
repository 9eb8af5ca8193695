// Looks for NaN and infinity among the values that `key_mask` hides. Only those would get past a
// weight of zero, and clearing hidden rows in each tile costs the forward a sixth of its speed.
//
// Each block leaves a flag. A warp takes a few tokens at a time, and reads only the hidden ones.
#include <rafters/ptx/memory.cuh>

#include "../strides.cuh"

struct Tensors {
  const T* v;
  const char* mask;
  u32* flags;
};

struct Arguments {
  Strides v, mask;
  int lengths[3], heads;
  u32 tokens;  // of all images
};

constexpr int AT_ONCE = 8, CHUNKS = DV / 8;

__device__ inline i64 offset_of(u32 token, const Strides& strides, const Arguments& arguments) {
  i64 offset = 0;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    offset += token % arguments.lengths[a] * strides.axes[a];
    token /= arguments.lengths[a];
  }
  return offset + token * strides.batch;
}

extern "C" __global__ void attention_hidden_values(const __grid_constant__ Tensors tensors,
                                                   const __grid_constant__ Arguments arguments) {
  pdl_wait();
  pdl_launch_dependents();
  const u32 warps = gridDim.x * warp_count();
  float zero = 0;  // unless it meets what is not finite
  for (u32 first = (warp_index() * gridDim.x + blockIdx.x) * AT_ONCE; first < arguments.tokens;
       first += warps * AT_ONCE) {
    const u32 token = min(first + lane_index() % AT_ONCE, arguments.tokens - 1);
    const bool is_shown = tensors.mask[offset_of(token, arguments.mask, arguments)];
    const i64 own_offset = offset_of(token, arguments.v, arguments);
    for (u32 lanes = __ballot_sync(FULL_MASK, !is_shown) % (1 << AT_ONCE); lanes;
         lanes &= lanes - 1) {
      const i64 offset = __shfl_sync(FULL_MASK, own_offset, __ffs(lanes) - 1);
#pragma unroll 4
      for (u32 i = lane_index(); i < arguments.heads * CHUNKS; i += WARP) {
        const i64 chunk = offset + i / CHUNKS * arguments.v.head + i % CHUNKS * 8;
        const auto values = ld_global<8>(tensors.v + chunk);
#pragma unroll
        for (int j = 0; j < 8; ++j) zero = fmaf(values[j], 0, zero);
      }
    }
  }
  const bool is_found = __syncthreads_or(zero != 0);
  if (threadIdx.x == 0) tensors.flags[blockIdx.x] = is_found;
}
