// The arithmetic, apart from who holds which columns. Both directions have the same three steps:
// reduce each tile to a partial, merge a row's partials, write each tile's results.
//
//   forward    partial: m = max x, s = sum exp(x - m)      y = exp(x - m) / s
//     LOG                                                   y = x - m - log s
//   backward   partial: s = sum g y                         dx = y (g - s)
//     LOG      partial: s = sum g                           dx = g - exp(y) s
//
// Settings:
//   LOG    log_softmax
//   KEEP   the forward keeps exp(x - m) in registers instead of computing it twice
#pragma once
#include "scale.cuh"
#include "tile.cuh"

struct alignas(8) Partial {
  float max, sum;  // the backward's max is 0

  // Never 0, since max is never NaN: memory that was cleared shows which partials have come.
  __device__ u64 encode() const { return u64(__float_as_uint(sum)) << 32 | ~__float_as_uint(max); }

  __device__ static Partial decode(u64 bits) {
    return {__uint_as_float(~u32(bits)), __uint_as_float(u32(bits >> 32))};
  }
};

constexpr float LOWEST_MAX = BACKWARD ? 0.f : -FLOAT_MAX;

// The sum of a partial, restated for a larger maximum.
__device__ inline float sum_under(const Scale& scale, Partial partial, float max) {
  return BACKWARD ? partial.sum : partial.sum * weight(scale, partial.max, max);
}

__device__ inline Partial combine(const Scale& scale, Partial a, Partial b) {
  const float max = fmaxf(a.max, b.max);
  return {max, sum_under(scale, a, max) + sum_under(scale, b, max)};
}

// A warp merges encoded partials in a fixed order, so all warps of a row get the same bits.
__device__ inline Partial merge(const Scale& scale, const u64* partials, int count) {
  Partial own = {LOWEST_MAX, 0.f};
  if (lane_index() < count) own = Partial::decode(partials[lane_index()]);
  float max = own.max;
  if constexpr (!BACKWARD) {
#pragma unroll 1
    for (int i = lane_index() + WARP; i < count; i += WARP) {
      max = fmaxf(max, Partial::decode(partials[i]).max);
    }
    max = warp_max(max);
  }
  float sum = sum_under(scale, own, max);
#pragma unroll 1
  for (int i = lane_index() + WARP; i < count; i += WARP) {
    sum += sum_under(scale, Partial::decode(partials[i]), max);
  }
  return {max, warp_sum(sum)};
}

// Merges the partials of a block's warps. `slots` is shared memory with a word for each.
__device__ inline Partial merge_block(const Scale& scale, Partial partial, u64* slots) {
  if (lane_index() == 0) slots[warp_index()] = partial.encode();
  __syncthreads();
  return merge(scale, slots, min(warp_count(), WARP));
}

// Merges a stream of partials. Rounding errors would pile up in float32 over a long one.
class RunningPartial {
 public:
  __device__ void add(const Scale& scale, Partial partial) {
    if (!BACKWARD && partial.max > max_) {
      if (sum_ != 0) sum_ *= exp(wide_gap(scale, max_, partial.max));
      max_ = partial.max;
    }
    sum_ += sum_under(scale, partial, max_);
  }

  __device__ Partial total() const { return {max_, float(sum_)}; }

 private:
  float max_ = LOWEST_MAX;
  double sum_ = 0;
};

// Four short chains round less than one long one, and overlap.
template <class Term>
__device__ float sum_elements(Term term) {
  constexpr int CHAINS = ELEMENTS < 4 ? 1 : 4;
  float sums[CHAINS];
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i) {
    sums[i % CHAINS] = i < CHAINS ? term(i) : sums[i % CHAINS] + term(i);
  }
  if constexpr (CHAINS == 4) return warp_sum<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  return warp_sum<LANES>(sums[0]);
}

// The result for one element, given its row's merged partial.
class Formula {
 public:
  __device__ Formula() {}
  __device__ Formula(Partial row)
      : max_(row.max),
        total_(BACKWARD ? row.sum
               : LOG    ? logf(row.sum)
                        : reciprocal(row.sum)) {}

  // `first` is x or the gradient; only the backward reads `y`.
  __device__ float operator()(const Scale& scale, float first, float y) const {
    if constexpr (BACKWARD && LOG) {
      return scaled(scale, first - fast_exp2(y * float(LOG2_E)) * total_);
    } else if constexpr (BACKWARD) {
      return scaled(scale, y * (first - total_));
    } else {
      return LOG ? gap(scale, first, max_) - total_ : weight(scale, first, max_) * total_;
    }
  }

 private:
  float max_, total_;
};

class Work {
 public:
  __device__ Work(const Scale& scale, const Tile& tile) : scale_(scale), tile_(tile) {}

  // Over the tiles of LANES lanes.
  __device__ Partial reduce() {
    if constexpr (BACKWARD) {
      return {0.f, sum_elements([&](int i) { return tile_(0, i) * (LOG ? 1.f : tile_(1, i)); })};
    } else {
      max_ = warp_max<LANES>(tile_.max());
      const auto term = [&](int i) { return kept_[i] = weight(scale_, tile_(0, i), max_); };
      return {max_, sum_elements(term)};
    }
  }

  // With KEEP, `reduce` must have run.
  __device__ void write(const Share& share, Partial row) {
    const Formula formula(row);
    if constexpr (KEEP) {
      const float factor = formula(scale_, max_, 0.f);
      share.store([&](int i) { return kept_[i] * factor; });
    } else {
      tile_.forget();
      share.store([&](int i) { return formula(scale_, tile_(0, i), tile_(INPUTS - 1, i)); });
    }
  }

 private:
  Scale scale_;
  Tile tile_;
  float max_;
  float kept_[ELEMENTS];
};
