// A query's lse and delta, in the forms in which the consumers apply them.
#pragma once
#include "arguments.cuh"

// What is left to apply to a score. Adding a bias has scaled it already.
__device__ inline float pending_scale(const Arguments& arguments) {
  return BIASED ? 1 : arguments.scale;
}

// P = exp2((scale S - unfolded) log2(e) + exp_offset), where one of the two terms holds the lse.
//
// Folded into `exp_offset`, it leaves one FMA for each score. That rounds otherwise than the
// forward did, by float32's eps times the lse, so a large lse is subtracted from the rounded logit
// instead. So is any lse under a scale that would not keep the mask's -inf.
struct SplitLse {
  bool is_folded;
  float unfolded, exp_offset;

  SplitLse() = default;

  __device__ SplitLse(float lse, float scale)
      : is_folded(fabsf(lse) < 512 && scale > 1e-20f && scale < 1e20f),
        unfolded(is_folded ? 0 : lse),
        exp_offset(is_folded ? -lse * float(LOG2_E) : 0) {}
};

// A value for each column of the scores. A consumer lane finds those of its four columns in each
// 16 side by side.
struct alignas(16) Columns {
  float values[TILE_N];

  __device__ float& operator[](u32 column) {
    return values[column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2];
  }

  // That of value `i` of the lane's accumulator.
  __device__ float of_score(int i) const {
    const auto* fours = reinterpret_cast<const Pack<float, 4>*>(values) + lane_index() % 4;
    const Pack<float, 4> four = fours[i / 8 * 4];
    return four[i / 4 % 2 * 2 + i % 2];
  }
};

// Three bfloat16 whose sum is exactly `x`, then zeros.
__device__ inline Pack<bf16, 8> exact_terms(float x) {
  const u32 high = __float_as_uint(x) & 0xffff0000u;
  const float rest = x - __uint_as_float(high);
  const u32 middle = __float_as_uint(rest) & 0xffff0000u;
  const u32 low = __float_as_uint(rest - __uint_as_float(middle));
  return {{high >> 16 | middle, low >> 16, 0, 0}};
}

// Those of a halo tile's queries, which are the columns of S^T and dP^T.
struct HaloStatistics {
  // The B operand of one more step of dP^T, whose A is ones. That subtracts delta, at less cost
  // than loading it into each lane.
  Pack<bf16, 8> minus_delta[TILE_N];
  Columns unfolded_lse, exp_offset;
};
