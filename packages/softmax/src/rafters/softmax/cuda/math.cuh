// The arithmetic, apart from which thread holds which columns. Both directions take three steps:
// reduce each slice of a row to a partial, merge the row's partials, write each slice's results.
//
//   forward    partial: m = max x, s = sum exp(x - m)      y = exp(x - m) / s
//     LOG                                                   y = x - m - log s
//   backward   partial: s = sum g y                         dx = y (g - s)
//     LOG      partial: s = sum g                           dx = g - exp(y) s
#pragma once
#include <rafters/rows/slice.cuh>

#include "arguments.cuh"

using Partial = RowPartial<Scale, !BACKWARD>;
using Slice =
    RowSlice<In, INPUTS, Row, PACK, PACKS, LANES, RAGGED, LINE, VECTORIZED, SIGN, BACKWARD>;
using Fragment = Slice::Fragment;

// Sums `term(element)` over the slices of LANES lanes. Four short chains of additions round less
// than one long chain, and overlap.
template <class Term>
__device__ float sum_elements(Term term) {
  constexpr int CHAINS = Slice::ELEMENTS < 4 ? 1 : 4;
  float sums[CHAINS];
#pragma unroll
  for (int i = 0; i < Slice::ELEMENTS; ++i) {
    sums[i % CHAINS] = i < CHAINS ? term(i) : sums[i % CHAINS] + term(i);
  }
  if constexpr (CHAINS == 4) return warp_sum<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  return warp_sum<LANES>(sums[0]);
}

// Gives one element's result from its row's merged partial.
struct Epilogue {
  float row_max, normalizer;  // the latter is 1 / s or log s in the forward, and s in the backward

  __device__ Epilogue() {}
  __device__ Epilogue(Partial row) : row_max(row.row_max), normalizer(row.row_sum) {
    if (!BACKWARD) normalizer = LOG ? logf(row.row_sum) : rcp_approx(row.row_sum);
  }

  // In the backward, `x` is the gradient. Only the backward reads `y`.
  __device__ float operator()(const Scale& scale, float x, float y) const {
    if (BACKWARD && LOG) return scale.times(x - ex2_approx(y * float(LOG2_E)) * normalizer);
    if (BACKWARD) return scale.times(y * (x - normalizer));
    return LOG ? scale.shifted(x, row_max) - normalizer
               : scale.exp_shifted(x, row_max) * normalizer;
  }
};

// The first and the last step, for the slice that a thread has loaded.
struct Softmax {
  Scale scale;
  Fragment values;
  float local_max, exps[Slice::ELEMENTS];  // with KEEP_EXP, from `reduce` until `write`

  __device__ Softmax(const Scale& scale, const Fragment& values) : scale(scale), values(values) {}

  // The partial's maximum is `at_least` that, if one is given.
  template <class... Float>
  __device__ Partial reduce(Float... at_least) {
    if constexpr (BACKWARD) {
      return {0.f, sum_elements([&](int i) { return values(0, i) * (LOG ? 1.f : values(1, i)); })};
    } else {
      local_max = warp_max<LANES>(values.max());
      ((local_max = fmaxf(local_max, at_least)), ...);
      const auto term = [&](int i) { return exps[i] = scale.exp_shifted(values(0, i), local_max); };
      return {local_max, sum_elements(term)};
    }
  }

  // A function from an element to its result.
  __device__ auto results(Partial row) {
    const Epilogue epilogue(row);
    if constexpr (KEEP_EXP) {
      return [this, factor = epilogue(scale, local_max, 0.f)](int i) { return exps[i] * factor; };
    } else {
      values.make_opaque();
      return
          [this, epilogue](int i) { return epilogue(scale, values(0, i), values(INPUTS - 1, i)); };
    }
  }

  __device__ void write(Out* output, const Slice& slice, Partial row) {
    slice.store(output, results(row));
  }
};
