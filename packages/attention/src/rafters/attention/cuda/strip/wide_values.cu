// Small windows whose values are too wide for a record of the halo buffer.
//
// A record holds one tensor here, and each step down a strip takes several iterations: one for the
// keys or queries, and one for each piece of PADDED_D channels of the values or of dO. Meanwhile a
// warp holds a number for each pair of its whole box in registers. This is one of three passes:
//
//   Forward (WRITES_PIECES)  P, and then O = P V piece by piece.
//   Queries                  dP = dO V^T over the pieces; then P and dS, which it saves, and dQ.
//   Keys (OWNS_KEYS too)     dK = dS^T Q, and then dV = P^T dO piece by piece.
//
// In float32 the products and the issue of the copies bound it, and in 16 bits device memory.
#include "statistics.cuh"
#include "wide_slots.cuh"

struct Warp {
  const Strip& strip;
  const Tensors& tensors;
  const Arguments& arguments = strip.arguments;
  HaloBuffer buffer{strip, tensors};
  Scores held[MOST_PANELS][MOST_N_TILES / STEP_TILES];
  bool is_done = false;

  // Loads from global memory precede `iterate`, or they would queue behind its prefetch.
  __device__ void forward_step() {
    const OwnTile q = read_own<D>(tensors.q, arguments.q, 0);
    float factors[2];
    iterate([&] { softmax(q, factors); });
#pragma unroll 1
    for (int piece = 0; piece < PIECES; ++piece) {
      iterate([&] { apply<SECOND, DV>(factors, tensors.out, arguments.out, piece); });
    }
  }

  __device__ void query_step() {
    each_held([](float& dp, int) { dp = 0; });
#pragma unroll 1
    for (int piece = 0; piece < PIECES; ++piece) {
      const OwnTile grad = read_own<DV>(tensors.grad, arguments.grad, piece);
      iterate([&] { add_dp(grad); });
    }
    const OwnTile q = read_own<D>(tensors.q, arguments.q, 0);
    LseInputs inputs;
    inputs.read(tensors, strip, buffer.now);
    iterate([&] {
      save_probabilities(q, inputs.guarded().lse);
      find_ds(inputs.guarded());
      apply<FIRST, D>({arguments.scale, arguments.scale}, tensors.dq, arguments.dq, 0);
    });
  }

  __device__ void key_step() {
    read_saved(1);
    iterate(
        [&] { apply<FIRST, D>({arguments.scale, arguments.scale}, tensors.dk, arguments.dk, 0); });
    read_saved(0);
#pragma unroll 1
    for (int piece = 0; piece < PIECES; ++piece) {
      iterate([&] { apply<SECOND, DV>({1, 1}, tensors.dv, arguments.dv, piece); });
    }
  }

 private:
  __device__ void iterate(auto work) {
    buffer.enter();
    if (strip.is_busy(buffer.now)) work();
    is_done = !buffer.has_next();
    if (!is_done) buffer.fetch_late(), buffer.advance();
  }

  template <int DIM>
  __device__ OwnTile read_own(const char* tensor, const Strides& strides, int piece) const {
    const u32 chunk = strip.first_chunk(piece);
    OwnTile own;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      const u32 offset =
          strip.own_offset(strides, buffer.now, i % 2, Channels<DIM>::offset_of(chunk));
      own.chunks[i % 2][i / 2] =
          Channels<DIM>::read(tensor, strides, offset, chunk, i / 2 * QUAD_BYTES);
    }
    return own;
  }

  // `use(x, r)`, for each number of own token `r`.
  __device__ void each_held(auto use) {
#pragma unroll
    for (int i = 0; i < MOST_PANELS * MOST_N_TILES * 4; ++i) use((&held[0][0][0][0])[i], i % 4 / 2);
  }

  __device__ Step first_step(const Box& box, int panel) const {
    const auto [y, x] = box.corner(panel);
    return {box.panel(panel), {box.rows.first, y, x}};
  }

  // `use(scores, step)`, with the held ones of each.
  __device__ void each_step(auto use) {
    const Box box(buffer);
#pragma unroll
    for (int p = 0; p < MOST_PANELS; ++p) {
      if (p >= box.panels()) break;
      Step step = first_step(box, p);
#pragma unroll
      for (int n = 0; n < MOST_N_TILES / STEP_TILES; ++n, step.advance()) {
        if (OWNS_KEYS && n * STEP_TILES >= box.n_tiles()) break;
        // A branch that is never taken. In one long basic block, ptxas hoists
        // loads until it spills.
        if (!OWNS_KEYS && blockIdx.z == 1 + p * MOST_N_TILES + n) break;
        use(held[p][n], step);
      }
    }
  }

  __device__ void find_logits(Scores& scores, const OwnTile& q, const Step& step) const {
    mma_nt<FIRST>(scores, q, step.panel.iterator);
    step.panel.make_logits(scores, arguments);
  }

  // Leaves P unnormalized, and stores the lse.
  __device__ void softmax(const OwnTile& q, float (&factors)[2]) {
    each_step([&](Scores& scores, const Step& step) { find_logits(scores, q, step); });
    float row_max[2] = {-FLOAT_MAX, -FLOAT_MAX}, row_sum[2] = {};
    each_held([&](float logit, int r) { row_max[r] = fmaxf(row_max[r], logit); });
    for (float& x : row_max) x = warp_max<4>(x);
    const float scale_log2 = folded_scale(arguments) * float(LOG2_E);
    each_held(
        [&](float& x, int r) { row_sum[r] += x = ex2_approx((x - row_max[r]) * scale_log2); });
    finish_softmax(factors, row_max, row_sum, tensors, strip, buffer.now);
  }

  // Stores the product of the held numbers with the staged TENSOR.
  template <int TENSOR, int DIM>
  __device__ void apply(const float (&factors)[2], char* result, const Strides& strides,
                        int piece) {
    // Or the compiler would keep both TF32 parts of each from piece to piece.
    if (IS_FLOAT) each_held([](float& x, int) { asm volatile("" : "+f"(x)); });
    Accumulator sums;
    each_step([&](Scores& x, const Step& step) {
      sums.add<TENSOR, Tf32::TRUNCATED>(x, step.panel.iterator);
    });
    strip.write<DIM>(sums, factors, result, strides, buffer.now, piece);
  }

  __device__ void add_dp(const OwnTile& grad) {
    each_step([&](Scores& dp, const Step& step) {
      Scores part;
      mma_nt<SECOND, Tf32::TRUNCATED>(part, grad, step.panel.iterator);
#pragma unroll
      for (int i = 0; i < 4 * STEP_TILES; ++i) dp[i / 4][i % 4] += part[i / 4][i % 4];
    });
  }

  // The registers hold dP, and have no room for P.
  __device__ void save_probabilities(const OwnTile& q, float own_lse) const {
    const float lse[2] = {__shfl_sync(FULL_MASK, own_lse, 0, 4),
                          __shfl_sync(FULL_MASK, own_lse, 1, 4)};
    const Box box(buffer);
#pragma unroll 1
    for (int p = 0; p < MOST_PANELS; ++p) {
      Step step = first_step(box, p);
#pragma unroll 1
      for (int n = 0; n < MOST_N_TILES; n += STEP_TILES, step.advance()) {
        Scores scores;
        find_logits(scores, q, step);
#pragma unroll
        for (int i = 0; i < 4 * STEP_TILES; ++i) {
          scores[i / 4][i % 4] = probability(scores[i / 4][i % 4], lse[i % 4 / 2], arguments);
        }
        own_slots().each(step, [&](int n, int i, Slot& p) { p = rounded(scores[n][i]); });
      }
    }
    own_slots().save(tensors.saved, 0);
  }

  // Turns dP into dS, and saves that.
  __device__ void find_ds(const LseInputs& inputs) {
    float dots[2] = {}, sums[2] = {};
    each_step([&](Scores& dp, const Step& step) {
      own_slots().each(step, [&](int n, int i, Slot& p) {
        dots[i / 2] = fmaf(widened(p), dp[n][i], dots[i / 2]), sums[i / 2] += widened(p);
      });
    });
    const float delta[2] = {inputs.delta(0, dots[0], sums[0]), inputs.delta(1, dots[1], sums[1])};
    each_step([&](Scores& dp, const Step& step) {
      Scores ds = {};
      own_slots().each(step, [&](int n, int i, Slot& slot) {
        slot = rounded(ds[n][i] = widened(slot) * (dp[n][i] - delta[i / 2]));
      });
#pragma unroll
      for (int i = 0; i < 4 * STEP_TILES; ++i) dp[i / 4][i % 4] = ds[i / 4][i % 4];
    });
    own_slots().save(tensors.saved, 1);
  }

  __device__ OwnSlots own_slots() const { return {{}, strip, buffer.now}; }

  __device__ void read_saved(int which) {
    if (!strip.is_busy(buffer.now)) return;
    const HaloSlots slots = {{}, strip, buffer.now};
    each_step([&](Scores& x, const Step& step) { slots.read(x, step, tensors.saved, which); });
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_wide_values(const __grid_constant__ Tensors tensors,
                          const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  pdl_wait();
  pdl_launch_dependents();
  for (Warp warp = {strip, tensors}; !warp.is_done;) {
    if constexpr (OWNS_KEYS) {
      warp.key_step();
    } else if constexpr (WRITES_PIECES) {
      warp.forward_step();
    } else {
      warp.query_step();
    }
  }
}
