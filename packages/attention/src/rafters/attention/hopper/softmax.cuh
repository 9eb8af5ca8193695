// The online softmax of a thread's two rows.
//
// As in FlashAttention-4 (Zadouri and others), a row keeps its old maximum until a score passes it
// by far. Here the weights' sum shows that afterwards, and the tile is then weighed again. So most
// tiles need no maximum at all, and no rescaling of the output.
#pragma once
#include "arguments.cuh"

// Pairs of them, as the product with the values takes them.
using Weights = u32[KEYS / 16][4];

struct Softmax {
  static constexpr float HEAVIEST = 4096;  // sum of a lane's weights in a tile; float16 holds it

  float scale;                               // positive
  float base[2] = {-FLOAT_MAX, -FLOAT_MAX};  // the score whose weight is 1
  float shift[2];                            // that takes it to an exponent of 0
  float total[2] = {};                       // of this lane's weights
  bool is_settled = false;                   // whether the warp's shifts may serve another tile

  // For the first tile.
  __device__ void start(Accumulator<KEYS>& scores, Weights& weights) {
    rebase(scores, nullptr);
    exponentiate(scores, weights, total);
  }

  // For a later one. `out` holds the products of all earlier weights, and `mask` hides scores.
  template <class F>
  __device__ void add(Accumulator<KEYS>& scores, Weights& weights, Accumulator<D>& out, F mask) {
    float sums[2];
    if (is_settled) {
      mask();
      exponentiate(scores, weights, sums);
      is_settled = !__any_sync(ALL_LANES, fmaxf(sums[0], sums[1]) > HEAVIEST);
    }
    if (!is_settled) {
      mask();
      rebase(scores, &out);
      exponentiate(scores, weights, sums);
    }
    total[0] += sums[0], total[1] += sums[1];
  }

  __device__ float lse(int half, float sum) const {
    return __fmul_rn(base[half], scale) + __logf(sum);
  }

 private:
  __device__ float to_log2() const { return scale * float(LOG2_E); }

  __device__ void exponentiate(Accumulator<KEYS>& scores, Weights& weights, float* sums) const {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const float first = fast_exp2(fmaf(scores[2 * i], to_log2(), shift[i % 2]));
      const float second = fast_exp2(fmaf(scores[2 * i + 1], to_log2(), shift[i % 2]));
      sums[i % 2] = (i < 2 ? first : sums[i % 2] + first) + second;
      weights[i / 4][i % 4] = Pack<T, 2>::from({first, second}).words[0];
      asm volatile("" : "+r"(weights[i / 4][i % 4]));
    }
  }

  __device__ void rebase(Accumulator<KEYS>& scores, Accumulator<D>* out) {
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sides[2] = {base[half], base[half]};
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        sides[i % 2] = fmaxf(sides[i % 2], scores[i / 2 * 4 + 2 * half + i % 2]);
      }
      const float most = warp_max<4>(fmaxf(sides[0], sides[1]));
      decay[half] = fast_exp2((base[half] - most) * to_log2());
      total[half] *= decay[half];
      base[half] = most;
      shift[half] = most == -FLOAT_MAX ? 0 : -most * to_log2();
    }
    if (out) {
#pragma unroll
      for (int i = 0; i < out->SIZE; ++i) (*out)[i] *= decay[i / 2 % 2];
    }
    is_settled = __all_sync(ALL_LANES, fminf(base[0], base[1]) > -FLOAT_MAX);
    // One instruction both subtracts and multiplies, unless the rounded product would not do.
    if (__any_sync(ALL_LANES, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024)) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) scores[i] -= base[i / 2 % 2];
      shift[0] = shift[1] = 0;
      is_settled = false;
    }
  }
};
