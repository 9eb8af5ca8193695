// How a consumer of fp16x3.cu splits A in registers, as scaling.cuh says, in one pass.
//
// A row's largest magnitude is not known in advance. So its scale is set by the first stage, with
// some headroom. If a later value would overflow, the scale falls and the sums so far are rescaled,
// as in online softmax.
#pragma once
#include "accumulator_tile.cuh"
#include "raw_tile.cuh"

// A thread's operands of `wgmma` for a stage: the high parts of each k-step, then the low parts.
struct Fragments {
  using Step = u32[4];
  Step steps[2 * STEPS];

  __device__ const Step& k_step(int i) const { return steps[i]; }
};

// A thread's share of two rows, 8 apart. Four neighbouring lanes share them, and the whole warp
// calls each method.
template <class Raw>
class OnlineSplitter {
  static constexpr int PAIRS = 2 * STEPS;  // of a row in a stage
  static constexpr int HEADROOM = 2;       // in bits, beyond that of split.cu
  static constexpr float OVERFLOW = 0x1p15f, SUBUNITS = 32;
  using Halves = Pack<f16, 2>;

 public:
  // Fails if a value is too large or underflows, unless the splitter `is_adapted` to this stage.
  __device__ bool split(Raw raw, Fragments& parts, bool is_adapted) {
    float sums[2];
    Halves maxima[2];
    bool is_out_of_range = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      u32 least = ~0u;
      sums[row] = sum[row];
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        const auto x = read(raw, row, pair);
        const float scaled[] = {x[0] * scale[row], x[1] * scale[row]};
        const auto high = Halves::from(scaled);
        const float rest[] = {(scaled[0] - high[0]) * LOW_SCALE, (scaled[1] - high[1]) * LOW_SCALE};
        parts.steps[pair / 2][pair % 2 * 2 + row] = high.words[0];
        parts.steps[STEPS + pair / 2][pair % 2 * 2 + row] = Halves::from(rest).words[0];
        least = min(least, min(magnitude_key(x[0]), magnitude_key(x[1])));
        sums[row] = sums[row] + fabsf(scaled[0]) + fabsf(scaled[1]);
        maxima[row] = pair ? maxima[row].max(high.abs()) : high.abs();
      }
      is_out_of_range |= is_tiny(least, row);
    }
    const auto halves = [&](u32 selector) {
      return Halves{__byte_perm(maxima[0].words[0], maxima[1].words[0], selector)};
    };
    const Halves largest = halves(0x5410).max(halves(0x7632));
    is_out_of_range |= fmaxf(largest[0], largest[1]) >= OVERFLOW;
    if (__any_sync(FULL_MASK, is_out_of_range & !is_adapted)) return false;
    amax = amax.max(largest), sum[0] = sums[0], sum[1] = sums[1];
    return true;
  }

  // Lowers the scales to fit a stage, and counts its underflow. The sums so far must be multiplied
  // by the `factors`.
  __device__ void adapt(Raw raw, float (&factors)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = 0;
      u32 least = ~0u;
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) {
        const float x = read(raw, row, i / 2)[i % 2];
        largest = fmaxf(largest, fabsf(x)), least = min(least, magnitude_key(x));
      }
      const int exponent = root_exponent(__float_as_uint(warp_max<4>(largest)), HEADROOM);
      const u32 before = __float_as_uint(scale[row]);
      scale[row] = fminf(scale[row], power_of_two(-2 * exponent));
      const bool has_sums = in_any_of_row(sum[row] > 0);
      factors[row] = has_sums ? scale[row] * __uint_as_float(0x7f000000 - before) : 1;
      sum[row] *= factors[row];
      // Once the sums have shrunk by 2^64 they might underflow too, and this adds up to a unit.
      if (has_sums && lane_index() % 4 == 0)
        underflow[row] += before - __float_as_uint(scale[row]) >> 24;
      if (is_tiny(least, row)) count_underflow(raw, row);
    }
    amax = Halves::from({amax[0] * factors[0], amax[1] * factors[1]});
  }

  // In bits 0 and 8, judged by one stage.
  __device__ static u32 have_low_parts(const Fragments& parts) {
    const auto& low = parts.k_step(STEPS);
    const auto of_row = [&](int row) {
      return in_any_of_row((low[row] | low[row + 2]) & 0x7fff7fff);
    };
    return of_row(0) | of_row(1) << 8;
  }

  // The signs are not counted, and are taken to agree.
  __device__ RowScale row_scale(int row, u32 k_size) const {
    const float mean = warp_sum<4>(sum[row]) * rcp_approx(k_size);
    const int exponent = 127 - int(__float_as_uint(scale[row]) >> 23) >> 1;
    RowScale found =
        RowScale::of<LONG_SUM>(exponent, warp_max<4>(amax[row]), mean, 1, false, k_size);
    found.underflow = __float2uint_rd(warp_sum<4>(underflow[row]) * (1 / SUBUNITS));
    return found;
  }

 private:
  float scale[2] = {0x1p126f, 0x1p126f};
  float sum[2] = {};        // of the scaled magnitudes
  Halves amax = {};         // of those, for both rows
  float underflow[2] = {};  // in SUBUNITS of a unit

  __device__ static Pack<float, 2> read(Raw raw, int row, int pair) {
    return read_columns<2>(raw, 8 * row, 8 * pair);
  }

  __device__ static bool in_any_of_row(bool own) {
    return __ballot_sync(FULL_MASK, own) >> lane_index() / 4 * 4 & 0xf;
  }

  // Half the key of zero is NaN.
  __device__ bool is_tiny(u32 key, int row) const {
    return __uint_as_float(key / 2) * scale[row] < TINY;
  }

  __device__ void count_underflow(Raw raw, int row) {
    float units = 1;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      const float scaled = fabsf(read(raw, row, i / 2)[i % 2]) * scale[row];
      units += scaled < TINY ? fminf(scaled / UNDERFLOW_UNIT, 4) : 0;
    }
    underflow[row] += units * SUBUNITS;
  }
};
