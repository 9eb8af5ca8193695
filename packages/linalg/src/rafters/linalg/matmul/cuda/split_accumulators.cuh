// How a consumer warp accumulates the three products of float16 parts.
//
// Tensor cores truncate: each term to 25 bits below the largest, the accumulator among them, and
// then the result. So high times high goes to a `partial` accumulator, which every PROMOTE_STEPS is
// promoted: added to the `result` on the CUDA cores. That takes time from the tensor cores, even
// from another warp's. High times low goes to `cross`, whose truncation is too small to matter.
//
// After single k-steps, promotion is Kahan's summation, which takes three additions. Otherwise it
// takes one, and Kahan's summation adds each segment of K to a third sum in shared memory.
#pragma once
#include "accumulator_tile.cuh"

constexpr int THIRD_SUM_BYTES = Acc::SIZE * WARP * sizeof(float);  // of a warp

template <int PROMOTE_STEPS>
class SplitAccumulators {
  static constexpr int LOW = 2, GROUP = PROMOTE_STEPS < LOW ? PROMOTE_STEPS : LOW;
  static constexpr bool COMPENSATED = PROMOTE_STEPS == 1;

 public:
  static constexpr int UNROLL = PROMOTE_STEPS / GROUP;
  Acc result = {};

  // A stage holds two k-steps of high parts, then their low parts. Returns while the last of its
  // cross terms are still running.
  template <class A, class B>
  __device__ void mma_stage(const A& a, B b, bool accumulate, int unrolled) {
#pragma unroll
    for (int first = 0; first < LOW; first += GROUP) {
      const int before = unrolled * LOW + first;
      const bool opens = before % PROMOTE_STEPS == 0;
      const bool closes = (before + GROUP) % PROMOTE_STEPS == 0;
      partial.fence_operands();
      wgmma_fence();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        wgmma<f16>(partial, a.k_step(i), b.k_step(i), COMPENSATED || !opens || i > first);
      }
      wgmma_commit();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        wgmma<f16>(cross, a.k_step(i), b.k_step(LOW + i), accumulate || i > 0);
        wgmma<f16>(cross, a.k_step(LOW + i), b.k_step(i));
      }
      wgmma_commit();
      wgmma_wait<1>();
      partial.fence_operands();
      if constexpr (COMPENSATED) {
        kahan_add<false>(result, partial, first > 0);
      } else if (closes) {
#pragma unroll
        for (int i = 0; i < Acc::SIZE; ++i) result[i] += partial[i];
      }
    }
  }

  // The other methods follow `wgmma_wait<0>`. `buffer` holds the third sum, which the first segment
  // starts. Until then, the last tile's stores may be reading it.
  __device__ void end_segment(bool is_first, void* buffer) {
    static_assert(!COMPENSATED);
    cross.fence_operands();
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) result[i] = fmaf(cross[i], 1 / LOW_SCALE, result[i]);
    if (is_first) {
      tma_store_wait<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Acc::SIZE; i += 4) {
        third_sum(buffer, i) = Four::from({result[i], result[i + 1], result[i + 2], result[i + 3]});
      }
      result = {};
    } else {
      update_third_sum(buffer, [&](int i, float& sum) { kahan_add(sum, result[i]); });
    }
  }

  // Multiplies the sums of each of the thread's rows.
  __device__ void rescale(const float (&factors)[2], bool is_first, void* buffer) {
    cross.fence_operands();
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i)
      result[i] *= factors[i / 2 % 2], cross[i] *= factors[i / 2 % 2];
    if (!is_first) update_third_sum(buffer, [&](int i, float& sum) { sum *= factors[i / 2 % 2]; });
    cross.fence_operands();
  }

  // Truncation shrinks a sum by a steady share. In one product that is below the noise, but through
  // the layers of a model it adds up. So it is added back, unless an operand has no low parts: then
  // the sum may be exact. Bits 0 and 8 of `have_low_parts` tell that for the thread's rows.
  __device__ void finish(bool is_first, void* buffer, u32 have_low_parts) {
    constexpr float SHARE = 2e-8f + 1.75e-8f * PROMOTE_STEPS;  // fitted on normal data
    cross.fence_operands();
    const auto plus_small_terms = [&](int i, float addend, float sum) {
      const float share = have_low_parts >> i / 2 % 2 * 8 & 1 ? SHARE * LOW_SCALE : 0;
      return fmaf(fmaf(sum, share, cross[i]), 1 / LOW_SCALE, addend);
    };
    if (COMPENSATED || is_first) {
#pragma unroll
      for (int i = 0; i < Acc::SIZE; ++i) {
        result[i] = COMPENSATED ? result[i] + plus_small_terms(i, partial[i], result[i])
                                : plus_small_terms(i, result[i], result[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Acc::SIZE; ++i) {
        const float sum = Four(third_sum(buffer, i))[i % 4];
        result[i] = sum + plus_small_terms(i, result[i], sum + result[i]);
      }
    }
  }

 private:
  using Four = Pack<float, 4>;
  Acc partial = {}, cross = {};

  __device__ static Four& third_sum(void* buffer, int i) {
    return static_cast<Four*>(buffer)[i / 4 * WARP + lane_index()];
  }

  template <class Update>
  __device__ static void update_third_sum(void* buffer, Update update) {
#pragma unroll
    for (int i = 0; i < Acc::SIZE; i += 4) {
      const Four before = third_sum(buffer, i);
      float sums[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) update(i + j, sums[j] = before[j]);
      third_sum(buffer, i) = Four::from(sums);
    }
  }
};
