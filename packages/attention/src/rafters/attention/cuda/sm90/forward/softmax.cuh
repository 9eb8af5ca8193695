// The online softmax of a thread's two rows, with conditional rescaling.
//
// As in FlashAttention-4 (Zadouri and others), a row keeps a stale `row_max` until a score exceeds
// it by far. Here the sum of the tile's probabilities shows that afterwards, and the tile is then
// done again. So most tiles need no maximum at all, and no rescaling of the output.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/rows/reduce.cuh>

#include "../tiles.cuh"

// Unnormalized, in 16-bit pairs: the A operand of P V.
using Probabilities = Fragments<TILE_N>;

struct Softmax {
  static constexpr float MAX_SUM = 4096;  // of a lane's probabilities in a tile; float16 holds it

  float scale;                                  // positive
  float row_max[2] = {-FLOAT_MAX, -FLOAT_MAX};  // may be stale, that is, lower than the true one
  float exp_offset[2];                          // -row_max * scale_log2
  float row_sum[2] = {};                        // over this lane's columns
  bool max_is_valid = false;  // whether the warp may try the next tile with this `row_max`

  // For the first tile.
  __device__ void start(Accumulator<TILE_N>& scores, Probabilities& p) {
    update_max(scores, nullptr);
    exponentiate(scores, p, row_sum);
  }

  // For each later tile. `out` holds P V of all earlier ones, and `mask()` masks the scores.
  template <class F>
  __device__ void update(Accumulator<TILE_N>& scores, Probabilities& p, Sums<DV>& out, F mask) {
    float sums[2];
    if (max_is_valid) {
      mask();
      exponentiate(scores, p, sums);
      max_is_valid = !__any_sync(FULL_MASK, fmaxf(sums[0], sums[1]) > MAX_SUM);
    }
    if (!max_is_valid) {
      mask();
      update_max(scores, &out);
      exponentiate(scores, p, sums);
    }
    row_sum[0] += sums[0], row_sum[1] += sums[1];
  }

  __device__ float lse(int r, float sum) const {
    return __fmul_rn(row_max[r], scale) + __logf(sum);
  }

 private:
  __device__ float scale_log2() const { return scale * float(LOG2_E); }

  __device__ void exponentiate(Accumulator<TILE_N>& scores, Probabilities& p, float* sums) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 4; ++i) {
      const float first = ex2_approx(fmaf(scores[2 * i], scale_log2(), exp_offset[i % 2]));
      const float second = ex2_approx(fmaf(scores[2 * i + 1], scale_log2(), exp_offset[i % 2]));
      sums[i % 2] = (i < 2 ? first : sums[i % 2] + first) + second;
      p[i / 4][i % 4] = Pack<T, 2>::from({first, second}).words[0];
      asm volatile("" : "+r"(p[i / 4][i % 4]));
    }
  }

  __device__ void update_max(Accumulator<TILE_N>& scores, Sums<DV>* out) {
    float rescale[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float maxima[2] = {row_max[r], row_max[r]};
#pragma unroll
      for (int i = 0; i < TILE_N / 4; ++i) {
        maxima[i % 2] = fmaxf(maxima[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      }
      const float new_max = warp_max<4>(fmaxf(maxima[0], maxima[1]));
      rescale[r] = ex2_approx((row_max[r] - new_max) * scale_log2());
      row_sum[r] *= rescale[r];
      row_max[r] = new_max;
      exp_offset[r] = new_max == -FLOAT_MAX ? 0 : -new_max * scale_log2();
    }
    if (out) {
#pragma unroll
      for (int i = 0; i < out->SIZE; ++i) (*out)[i] *= rescale[i / 2 % 2];
    }
    max_is_valid = __all_sync(FULL_MASK, fminf(row_max[0], row_max[1]) > -FLOAT_MAX);
    // One FMA scales a score and subtracts row_max, unless the offset is too large to round safely.
    if (__any_sync(FULL_MASK, fmaxf(fabsf(exp_offset[0]), fabsf(exp_offset[1])) > 1024)) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) scores[i] -= row_max[i / 2 % 2];
      exp_offset[0] = exp_offset[1] = 0;
      max_is_valid = false;
    }
  }
};
