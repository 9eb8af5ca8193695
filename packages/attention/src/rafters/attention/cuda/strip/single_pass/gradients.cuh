// A warp's products: its keys against each tile of queries that sees them, and later its queries
// against each tile of their keys.
#pragma once
#include "../logits.cuh"
#include "stages.cuh"

// Calls `visit` with each tile's place. There must be one. If the block WALKS, the row is 0, and
// stands for the band.
__device__ void each_tile(const Range (&tiles)[3], auto visit) {
  int place[3] = {WALKS ? 0 : tiles[ROWS].first};
#pragma unroll 1
  do {
    place[MIDDLE] = tiles[MIDDLE].first;
#pragma unroll 1
    do {
      place[COLUMNS] = tiles[COLUMNS].first;
#pragma unroll 1
      do {
        visit(place);
      } while (++place[COLUMNS] < tiles[COLUMNS].end);
    } while (HAS_AXIS<MIDDLE> && ++place[MIDDLE] < tiles[MIDDLE].end);
  } while (HAS_AXIS<ROWS> && !WALKS && ++place[ROWS] < tiles[ROWS].end);
}

__device__ inline bool is_any(const Range (&tiles)[3]) {
  bool is_any = true;
  each_axis([&](int a) { is_any &= (WALKS && a == ROWS) || tiles[a].size() > 0; });
  return is_any;
}

struct KeyGradient {
  static constexpr int BIAS_STEP = IS_SEQUENCE ? 1 : Bias::PLANE;  // along the LANE_AXIS

  const OwnTile k, v;
  const WarpTile& tile;
  const Stages& stages;
  const Pairs& pairs;
  Accumulator dk, dv;

  __device__ KeyGradient(const Stages& stages, const Pairs& pairs)
      : k(stages.read(stages.keys()).rearranged()),
        v(stages.read(stages.values()).rearranged()),
        tile(stages.tile),
        stages(stages),
        pairs(pairs) {}

  // Leaves dS in the buffer at `ds_start`.
  __device__ void add_all(u32 ds_start, bool has_huge_lse) {
    if (is_uniformly(has_huge_lse)) {
      each_tile(pairs.queries, [&](const int (&queries)[3]) { add<true>(queries, ds_start); });
    } else {
      each_tile(pairs.queries, [&](const int (&queries)[3]) { add<false>(queries, ds_start); });
    }
  }

  __device__ void write(const Step& step, u32 free_stage) const {
    const Arguments& arguments = tile.arguments;
    stages.write<D>(Rounded::of(dk, arguments.scale), free_stage, step, step.dk, stages.tensors.dk,
                    arguments.dk);
    stages.write<DV>(Rounded::of(dv, 1), free_stage, step, step.dv, stages.tensors.dv,
                     arguments.dv);
  }

 private:
  template <bool HUGE_LSE>
  __device__ void add(const int (&queries)[3], u32 ds_offset) {
    const Arguments& arguments = tile.arguments;
    u32 visible[2] = {~0u, ~0u};
    const float* bias = Bias::table(arguments) + Bias::ENTRIES / 2;
    each_axis([&](int a) {
      const int first = queries[a] * side_of(a) + position_in_tile(a, 0, quad_lane());
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Range x = pairs.seen_by[a == LANE_AXIS ? r : 0][a];
        visible[r] &= a == LANE_AXIS ? bits_of({max(x.first - first, 0), max(x.end - first, 0)})
                                     : -u32((x.first <= first) & (first < x.end));
      }
      const int behind = WALKS && a == ROWS ? arguments.behind[a] * side_of(a) : 0;
      bias += (first - behind - tile.position[a]) * (a == ROWS     ? Bias::PLANE
                                                     : a == MIDDLE ? Bias::WIDTH
                                                                   : 1);
      ds_offset += tile.ds_offset(a, tile.place[a], queries[a]);
    });
    // A store of dS keeps later loads behind it, so a few are HELD back: as many as do not spill.
    constexpr int AT_ONCE = HUGE_LSE ? 1 : ROW_BAND, HELD = AT_ONCE - (AT_ONCE > 1 && !BIASED);
#pragma unroll 1
    for (int first = 0; first < ROW_BAND; first += AT_ONCE) {
      u32 ds[AT_ONCE][4];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        // Rows that see none of these keys may be another image's, whose NaN must stay there.
        const int row = first + i;
        const int stage =
            !WALKS || pairs.queries[ROWS].contains(row) ? row : arguments.behind[ROWS];
        add_pair<HUGE_LSE>(ds[i], stages.queries(stage) + tile.offset_of(queries),
                           {visible[0] >> 4 * row, visible[1] >> 4 * row},
                           bias + 4 * row * BIAS_STEP);
        if (HELD < AT_ONCE && i >= HELD)
          store_ds(ds[i - HELD], ds_offset + (row - HELD) * DS_BYTES);
      }
#pragma unroll
      for (int i = AT_ONCE - HELD; i < AT_ONCE; ++i)
        store_ds(ds[i], ds_offset + (first + i) * DS_BYTES);
    }
  }

  // S^T = K Q^T and dP^T = V dO^T; then dS = P (dP - delta), dV += P^T dO and dK += dS^T Q.
  template <bool HUGE_LSE>
  __device__ void add_pair(u32 (&ds)[4], u32 queries, const u32 (&visible)[2], const float* bias) {
    const Arguments& arguments = tile.arguments;
    const Fragments& fragments = stages.fragments;
    float scores[2][4], dscores[2][4];
    fragments.multiply<FIRST>(scores, k, queries);
    fragments.multiply<SECOND>(dscores, v, queries + TENSOR_BYTES);
    const auto& statistics =
        *reinterpret_cast<const Statistics*>(shared_memory + queries + SCALARS);
    const float4 lse = (HUGE_LSE ? statistics.lse : statistics.log2_lse)[quad_lane()];
    const float4 delta = statistics.delta[quad_lane()];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int r = i / 2 % 2, j = i / 4 * 2 + i % 2;
      float &score = scores[i / 4][i % 4], &dscore = dscores[i / 4][i % 4];
      const float logit = logit_of(score, arguments, [&] { return bias[(j - 2 * r) * BIAS_STEP]; });
      const float exponent = HUGE_LSE ? exponent_of(logit, (&lse.x)[j], arguments)
                             : BIASED ? fmaf(logit, float(LOG2_E), -(&lse.x)[j])
                                      : fmaf(score, arguments.scale * float(LOG2_E), -(&lse.x)[j]);
      score = ex2_approx(visible[r] >> j & 1 ? exponent : -infinity());
      dscore = score * (dscore - (&delta.x)[j]);
    }
    u32 p[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      p[i] = pair(scores[i / 2] + i % 2 * 2), ds[i] = pair(dscores[i / 2] + i % 2 * 2);
    fragments.read_transposed(queries + TENSOR_BYTES).add_product(dv, p);
    fragments.read_transposed(queries).add_product(dk, ds);
  }
};

struct QueryGradient {
  const Stages& stages;
  Accumulator rows[ROW_BAND];  // a circular buffer
  int oldest = 0;              // the band's first row in it

  // With the keys in this stage, and dS in the buffer at `ds_start`.
  __device__ void add_all(const Pairs& pairs, u32 stage, u32 ds_start) {
    each_tile(pairs.keys, [&](const int (&keys)[3]) { add(pairs, keys, stage, ds_start); });
  }

  // Takes the first row off the band.
  __device__ Rounded pop() {
    Rounded dq;
#pragma unroll
    for (int i = 0; i < ROW_BAND; ++i) {
      // Without the vote, the compiler indexes the rows, and so moves them to local memory.
      if (WALKS && !is_uniformly(oldest == i)) continue;
      dq = Rounded::of(rows[i], stages.arguments.scale), rows[i] = Accumulator();
    }
    oldest = wrapped(oldest + 1, ROW_BAND);
    return dq;
  }

  __device__ void write(const Rounded& dq, const Step& step, u32 free_stage) const {
    stages.write<D>(dq, free_stage, step, step.dq, stages.tensors.dq, stages.arguments.dq);
  }

 private:
  // dQ += dS K, for one tile of keys.
  __device__ void add(const Pairs& pairs, const int (&keys)[3], u32 stage, u32 ds_offset) {
    const WarpTile& tile = stages.tile;
    each_axis([&](int a) { ds_offset += tile.ds_offset(a, keys[a], tile.place[a]); });
    const auto row_of = [&](int i) { return WALKS ? wrapped(i + ROW_BAND - oldest, ROW_BAND) : 0; };
    u32 ds[ROW_BAND][4];
#pragma unroll
    for (int i = 0; i < ROW_BAND; ++i)
      ldmatrix_trans(ds[i], ds_address(ds_offset + row_of(i) * DS_BYTES));
    const Transposed k = stages.fragments.read_transposed(stage + tile.offset_of(keys));
#pragma unroll
    for (int i = 0; i < ROW_BAND; ++i) {
      if (!WALKS || pairs.queries[ROWS].contains(row_of(i))) k.add_product(rows[i], ds[i]);
    }
  }
};
