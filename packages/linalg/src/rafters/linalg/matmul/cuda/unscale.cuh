// From the scaled sums of wgmma.cu and fp16x3.cu to their results, and which of those need repair.
#pragma once
#include "accumulator_tile.cuh"

// In a SHORT_SUM, the errors of one term show if that can be half of it all. That is so from this
// product of two rows' crest factors on.
__device__ inline float crest_limit(const Gemm& gemm) {
  return SHORT_SUM ? 0.5f * u32(gemm.k) : infinity();
}

// An element of the result, or NaN if repair.cu must compute it again.
__device__ inline float unscaled(float sum, RowScale row, RowScale column, float crest_limit) {
  const float root = row.root() * column.root(), magnitude = fabsf(sum);
  const float underflow = float(row.underflow) + float(column.underflow);
  const bool is_risky =
      (magnitude > row.risky[0] * column.risky[0]) & (magnitude < row.risky[1] * column.risky[1]) |
      SHORT_SUM & (row.crest() * column.crest() > crest_limit);
  return (magnitude >= SAFE_SUM * underflow) & !is_risky ? sum * root * root : not_a_number();
}

// Whether so many sums look risky that bf16x6.cu should take over at once. A lane samples one, from
// so many `rows`.
__device__ inline bool looks_heavy_tailed(char* scratch, const ScratchLayout& layout,
                                          const Gemm& gemm, i64 rows) {
  constexpr int LEAST_RISKY = 6;
  const RowScale row = layout.rows.of(scratch, gemm, 0)[rows * lane_index() / WARP];
  const RowScale column = layout.columns.of(scratch, gemm, 0)[gemm.n * lane_index() / WARP];
  const bool is_risky =
      (row.risk() * column.risk() > 1) | (row.crest() * column.crest() > crest_limit(gemm));
  if (__popc(__ballot_sync(FULL_MASK, is_risky)) < LEAST_RISKY) return false;
  if (threadIdx.x == 0 && blockIdx.x == 0) layout.repair_info(scratch).work = layout.takeover_work;
  return true;
}

// What the epilogue needs of a tile's columns, in shared memory.
struct alignas(16) ColumnScales {
  static constexpr int PADDED = (TILE_N + WARP - 1) / WARP * WARP;
  static constexpr bool HAS_BIAS = BIAS_AXIS == BIAS_BY_COLUMN;
  float factors[PADDED], bias[PADDED];
  float underflow, risk, crest;  // the largest of each. A column that is not finite underflows.
  bool has_low;                  // whether any has

  // A whole warp calls this. Returns the largest weight among the lane's columns.
  template <class T>
  __device__ float load(const RowScale* columns, const T* all_bias, u32 first, const Gemm& gemm) {
    float own_underflow = 0, own_risk = 0, own_crest = 0, weight = 0;
    bool own_has_low = false;
#pragma unroll
    for (int i = 0; i < PADDED; i += WARP) {
      const u32 own = i + lane_index(), end = min(first + TILE_N, u32(gemm.n));
      const u32 index = min(first + own, end - 1);
      const RowScale column = columns[index];
      factors[own] = column.root() * column.root();
      if (HAS_BIAS) bias[own] = gemm.biased(0.0f, all_bias, 0, index);
      own_underflow = fmaxf(own_underflow, column.root() > 0 ? column.underflow : infinity());
      own_risk = fmaxf(own_risk, column.risk()), own_crest = fmaxf(own_crest, column.crest());
      own_has_low |= column.has_low();
      if (first + own < end) weight = fmaxf(weight, column.weight);
    }
    own_underflow = warp_max(own_underflow), own_risk = warp_max(own_risk);
    own_crest = warp_max(own_crest), own_has_low = __any_sync(FULL_MASK, own_has_low);
    if (lane_index() == 0) {
      underflow = own_underflow, risk = own_risk, crest = own_crest, has_low = own_has_low;
    }
    return weight;
  }
};

// Whether no element of the warp needs repair, and no row's factor can take a sum out of range.
__device__ inline bool is_safe(Acc& acc, const RowScale (&rows)[2], const ColumnScales& columns,
                               const Gemm& gemm) {
  bool is_safe = true;
#pragma unroll
  for (const RowScale& row : rows) {
    is_safe &= (row.root() >= 0x1p-32f) & (row.root() <= 0x1p32f);
    is_safe &= !(row.risk() * columns.risk > 1);
    if (SHORT_SUM) is_safe &= !(row.crest() * columns.crest > crest_limit(gemm));
  }
  const float underflow = float(max(rows[0].underflow, rows[1].underflow)) + columns.underflow;
  if (underflow > 0) {
    float least[] = {FLOAT_MAX, FLOAT_MAX};
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) least[i % 2] = fminf(least[i % 2], fabsf(acc[i]));
    is_safe &= fminf(least[0], least[1]) >= SAFE_SUM * underflow;
  }
  return __all_sync(FULL_MASK, is_safe);
}

// Undoes the scales of a warp's 16 rows, and adds the bias. `rows` are the thread's two.
template <class T>
__device__ void unscale(Acc& acc, TileCoord coord, const RowScale (&rows)[2],
                        const ColumnScales& columns, const T* bias, char* scratch,
                        const ScratchLayout& layout, const Gemm& gemm) {
  if (is_safe(acc, rows, columns, gemm)) {
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) {
      const float root = rows[i / 2 % 2].root(), sum = acc[i] * (root * root);
      const auto of_column = [&](const float* all) {
        return reinterpret_cast<const Pack<float, 2>*>(all)[i / 4 * 4 + lane_index() % 4][i % 2];
      };
      const float factor = of_column(columns.factors);
      acc[i] = columns.HAS_BIAS ? fmaf(sum, factor, of_column(columns.bias)) : sum * factor;
    }
    if (columns.HAS_BIAS) return;
  } else {
    const RowScale* all = layout.columns.of(scratch, gemm, coord.matrix);
    const u32 work = mark_for_repair(acc, coord, gemm, [&](int i) {
      const RowScale column = all[min(column_of(coord, i), u32(gemm.n) - 1)];
      return unscaled(acc[i], rows[i / 2 % 2], column, crest_limit(gemm));
    });
    if (work && lane_index() == 0) atomicAdd(&layout.repair_info(scratch).work, work);
  }
  add_bias(acc, coord, gemm, bias);
}

// Adds each lane's `weight` to the groups of outliers.cuh in a block's `RepairInfo`. In a LONG_SUM
// the results count too.
__device__ inline void note_weights(RepairInfo& info, float weight, Acc& results, TileCoord coord,
                                    const Gemm& gemm) {
  if constexpr (LONG_SUM) {
    float maxima[4] = {};  // in four chains, for the latency
#pragma unroll
    for (int i = 0; i < Acc::SIZE; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], fabsf(results[i]));
    const float own = sqrt_approx(fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])));
    const u32 peak = warp_max(__float_as_uint(own));
    if (lane_index() == 0) atomicMax(&info.peak, peak);
    weight = fmaxf(weight, own);
  }
  const u32 group = (lane_index() + group_rotation(coord, gemm)) % WARP;
  atomicMax(info.group_weights + group, __float_as_uint(weight));
}
