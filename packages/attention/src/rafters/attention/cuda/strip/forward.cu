// Neighborhood attention with a small window: the output and the lse.
//
// A block walks down a strip (strip.cuh) with its halo of keys and values in shared memory
// (halo_buffer.cuh). Each warp takes 16 queries against its own box of keys, STEP_TILES n-tiles of
// 8 keys at a time. Up to a 7 x 7 window that is one step; beyond it, the softmax is online.
//
// Device memory bounds it up to about that window, and then reads of shared memory: a warp reads
// each key and value of its box for only 16 queries.
#include "panel.cuh"
#include "statistics.cuh"

struct Softmax {
  static constexpr bool IS_ONLINE = HAS_EXTRA || Box::PANELS > 1 || Box::N_TILES > STEP_TILES;

  const OwnTile& q;
  SplitD& split_d;
  const Strip& strip;
  float row_max[2] = {-FLOAT_MAX, -FLOAT_MAX};
  float row_sum[2] = {};  // over this lane's columns
  Accumulator out;

  // Turns scores into unnormalized probabilities. One FMA can both scale a score and subtract
  // row_max, if the logits are so small that rounding `row_max * scale_log2` does no harm. Testing
  // for that pays only in an online softmax, and float32 has no precision to spare.
  template <int N>
  __device__ void exponentiate(float (&scores)[N][4], float scale_log2) {
    float shifts[2] = {-row_max[0] * scale_log2, -row_max[1] * scale_log2};
    const bool is_large = fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 1024;
    if (!IS_ONLINE || IS_FLOAT || __any_sync(FULL_MASK, is_large)) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) scores[i / 4][i % 4] -= row_max[i % 4 / 2];
      shifts[0] = shifts[1] = -0.f;
    }
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      float& score = scores[i / 4][i % 4];
      score = ex2_approx(fmaf(score, scale_log2, shifts[i % 4 / 2]));
      row_sum[i % 4 / 2] += score;
    }
  }

  // One step over N n-tiles: S = Q K^T, the softmax's update, and O += P V.
  template <int N>
  __device__ void add(auto& panel) {
    float scores[N][4];
    mma_nt<FIRST>(scores, q, panel.iterator);
    split_d.add(scores);
    panel.make_logits(scores, strip.arguments);
    const float scale_log2 = folded_scale(strip.arguments) * float(LOG2_E);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float columns[2] = {row_max[r], row_max[r]};
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        columns[i % 2] = fmaxf(columns[i % 2], scores[i / 2][2 * r + i % 2]);
      }
      const float new_max = warp_max<4>(fmaxf(columns[0], columns[1]));
      if constexpr (IS_ONLINE) {
        const float factor = ex2_approx((row_max[r] - new_max) * scale_log2);
        row_sum[r] *= factor;
        out.multiply(r, factor);
      }
      row_max[r] = new_max;
    }
    exponentiate(scores, scale_log2);
    out.add<SECOND>(scores, panel.iterator);
    panel.template advance<N>();
  }

  __device__ void add(const Box& box) {
#pragma unroll 1
    for (int i = 0; i < Box::PANELS; ++i) {
      Panel panel = box.panel(i);
#pragma unroll 1
      for (int n = 0; n < Box::N_TILES / STEP_TILES; ++n) add<STEP_TILES>(panel);
      if constexpr (Box::N_TILES % STEP_TILES > 0) add<Box::N_TILES % STEP_TILES>(panel);
    }
    if constexpr (HAS_EXTRA) {
#pragma unroll 1
      for (ExtraPanel panel = ExtraKeys{strip, box.buffer.now}.panel(); panel.left > 0;)
        add<2>(panel);
    }
  }

  __device__ void write(const Tensors& tensors, const Iteration& iter) {
    float factors[2];
    finish_softmax(factors, row_max, row_sum, tensors, strip, iter);
    strip.write<DV>(out, factors, tensors.out, strip.arguments.out, iter);
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_forward(const __grid_constant__ Tensors tensors,
                      const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  pdl_wait();
  pdl_launch_dependents();
  HaloBuffer buffer(strip, tensors);
  OwnTileLoader<D, Q_PACKED, 0> queries(buffer, tensors.q, arguments.q);
  Bias::stage(tensors, arguments, strip.head);
  SplitD split_d(arguments.split_d_start);
  for (;; buffer.advance()) {
    buffer.enter();
    const OwnTile q = queries.take().rearranged();
    queries.prefetch();
    if (strip.is_busy(buffer.now)) {
      Softmax softmax = {q, split_d, strip};
      softmax.add(Box(buffer));
      queries.refill();
      softmax.write(tensors, buffer.now);
    } else {
      queries.refill();
    }
    if (!buffer.has_next()) break;
    buffer.fetch_late();
  }
}
