// A query's lse and delta, on their way through global memory. Each lane has those of one of its
// two queries: odd lanes have the second one's.
#pragma once
#include "logits.cuh"
#include "strip.cuh"

// Stores the lse, and gives the factors that normalize the two rows. `row_sum` is over this lane's
// columns.
__device__ inline void finish_softmax(float (&factors)[2], const float (&row_max)[2],
                                      const float (&row_sum)[2], const Tensors& tensors,
                                      const Strip& strip, const Iteration& iter) {
  const float sums[2] = {warp_sum<4>(row_sum[0]), warp_sum<4>(row_sum[1])};
  const int r = quad_lane() % 2;
  const float logit = __fmul_rn(r ? row_max[1] : row_max[0], folded_scale(strip.arguments));
  st_global_if((strip.first_chunk() < 2) & strip.exists(iter, r),
               element<float>(tensors.lse, strip.own_offset(strip.arguments.lse, iter, r)),
               Pack<float, 1>::from({logit + __logf(r ? sums[1] : sums[0])}));
#pragma unroll
  for (int i = 0; i < 2; ++i) factors[i] = sums[i] == 0 ? 0 : rcp_approx(sums[i]);
}

struct LseInputs {
  float lse, grad_lse = 0;

  __device__ void read(const Tensors& tensors, const Strip& strip, const Iteration& iter) {
    const auto scalar = [&](char* tensor, const Strides& strides) {
      return ld_global<1>(
          element<float>(tensor, strip.own_offset(strides, iter, quad_lane() % 2)))[0];
    };
    lse = scalar(tensors.lse, strip.arguments.lse);
    if (LSE_GRADIENT) grad_lse = scalar(tensors.grad_lse, strip.arguments.grad_lse);
  }

  // A query without keys gets an lse that makes every probability 0.
  __device__ LseInputs guarded() const {
    return lse != -infinity() ? *this : LseInputs{infinity(), 0};
  }

  // delta = P . dP - dlse of query `r`, from this lane's parts of that product and of P's sum. The
  // latter is 1 but for the rounding of the lse, which would spoil the cancellation in dP - delta.
  __device__ float delta(int r, float dot, float sum) const {
    const float whole = warp_sum<4>(dot) * rcp_approx(fmaxf(warp_sum<4>(sum), 1e-30f));
    return LSE_GRADIENT ? whole - __shfl_sync(FULL_MASK, grad_lse, r, 4) : whole;
  }
};

// For the key pass.
__device__ inline void save_statistics(float lse, float delta, const Tensors& tensors,
                                       const Strip& strip, const Iteration& iter) {
  const int r = quad_lane() % 2;
  const u32 offset = strip.own_offset(strip.arguments.saved, iter, r);
  st_global_if((strip.first_chunk() < 2) & strip.exists(iter, r),
               element<float, 8>(tensors.saved, offset), Pack<float, 2>::from({lse, delta}));
}
