// A consumer warpgroup takes 64 own tokens of each work tile through the halo tiles that they meet.
//
// With P = exp(scale S - lse) and dS = P (dP - delta), a step is one of
//
//   S = Q K^T      dP = dO V^T      dQ += dS K                        if it owns queries
//   S^T = K Q^T    dP^T = V dO^T    dK += dS^T Q    dV += P^T dO      if it owns keys
//
// In its turn at the tensor cores it issues one step's gradients, then the next step's S and dP.
#pragma once
#include "../ping_pong.cuh"
#include "storage.cuh"

struct Consumer {
  static constexpr int NO_STAGE = -1;
  // Elsewhere it is faster to wait for dP, and to spread dS among the exponentials.
  static constexpr bool EXP_BEFORE_DP = !OWNS_KEYS && BOXES == 2;

  const Tensors& tensors;
  const Arguments& arguments;
  SharedStorage& smem;
  // dQ up to head dim 64 has too few products to gain from it. The bias's gradient keeps both
  // consumers in step.
  const PingPong<(OWNS_KEYS || BOXES == 2) && !BIAS_GRADIENT> ping_pong = {};
  const u32 quarter = warp_uniform(threadIdx.x / 64) - 2, half = quarter / 2;  // of the own tile
  OwnPipeline::State own_state = {};
  HaloPipeline::State halo_state = {};
  Fragments<D> first_own;  // these two, for the first OWN_IN_REGISTERS own tiles
  Fragments<DV> second_own;
  Fragments<TILE_N> weights[GRADIENTS];  // dS, and for keys P
  Sums<D> gradient;                      // dQ or dK
  Sums<DV> dv;
  SplitLse row_lse[2];  // of the thread's two queries, if it owns queries
  float row_delta[2];
  bool rows_are_folded;  // all of the warp's

  __device__ void run() {
    if (BIAS_GRADIENT) BiasGradient::clear(tensors.drpb_parts, arguments.geometry);
    for (;; own_state.advance()) {
      smem.own_pipeline.consumer_wait(own_state);
      fence_copies();
      const int steps = warp_uniform(smem.steps);
      if (steps == 0) break;
      prologue();
      mainloop(steps);
      epilogue();
    }
  }

 private:
  __device__ void prologue() {
    if (OWN_IN_REGISTERS > 0) smem.own[0].load_fragments(first_own);
    if (OWN_IN_REGISTERS > 1) smem.own[1].load_fragments(second_own);
    if (!OWNS_KEYS) compute_statistics();
    if (OWN_IN_REGISTERS == 2) smem.own_pipeline.consumer_release(0);
    gradient = {}, dv = {};
  }

  // delta = dO . O - dlse. The dot products are the diagonal of a `wgmma`, so that they round as
  // dP does: the two then cancel exactly where one key has all the weight.
  __device__ void compute_statistics() {
    const u32 stage = wait_for_stage(), row = lane_index() / 4;
    Accumulator<64> products = {};
    issue_own_times<1>(products, smem.stages[stage].out, half * 64);
    wgmma_commit();
    wgmma_wait<0>();
    products.fence_operands();
    smem.halo_pipeline.consumer_release(stage);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {  // selects, since an index would move them to local memory
        const bool is_diagonal = i == warp_index() % 4 * 2 + row % 2;
        dot = select(is_diagonal, products[i / 2 * 8 + 6 * r + i % 2], dot);
      }
      const Query query = smem.queries[own_row(r)];
      row_delta[r] = __shfl_sync(FULL_MASK, dot, row / 2, 4) - query.grad_lse;
      row_lse[r] = {query.lse, pending_scale(arguments)};
      if (query.statistics >= 0 && lane_index() % 4 == 0) {
        tensors.statistics[query.statistics] = {query.lse, row_delta[r]};
      }
    }
    rows_are_folded = __all_sync(FULL_MASK, row_lse[0].is_folded && row_lse[1].is_folded);
  }

  // Each step starts and ends in this consumer's turn.
  __device__ void mainloop(int steps) {
    int in_use = NO_STAGE;  // by the gradients' products, which run on into the next step
    ping_pong.wait();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const u32 stage = wait_for_stage(), flags = warp_uniform(smem.flags[stage]);
      if (BIAS_GRADIENT || flags >> 16 * half & MEETS_SOME * 0x0101) {
        compute_weights(stage, flags, in_use);
        if (left == 1) release_own();
        if (BIAS_GRADIENT && smem.bias.steps[stage].has_bias) {
          smem.bias_gradient.add(weights[0], smem.bias.steps[stage], tensors.drpb_parts,
                                 arguments.geometry);
        }
        ping_pong.wait();
        issue_gradients(stage);
        in_use = stage;
      } else {  // only the other consumer meets this tile
        ping_pong.pass();
        finish_gradients(in_use);
        in_use = NO_STAGE;
        release(stage);
        if (left == 1) release_own();
        ping_pong.wait();
      }
    }
    ping_pong.pass();
    finish_gradients(in_use);
  }

  __device__ void compute_weights(u32 stage, u32 flags, int in_use) {
    const auto& halo = smem.stages[stage].halo;
    const HaloStatistics& columns = smem.statistics[OWNS_KEYS ? stage : 0];
    // Issue S. The last step's weights free the registers for dP once their products are done.
    Accumulator<TILE_N> scores = {}, dp = {};
    issue_own_times<0>(scores, halo[0]);
    wgmma_commit();
    wgmma_wait<1>();
    release(in_use);
    const Mask mask(smem.masks[stage], smem.key_mask.shown, stage);
    asm volatile("" ::"r"(mask.visible[0][0]), "r"(mask.visible[1][0]) : "memory");  // load it now
    issue_own_times<1>(dp, halo[1]);
    if (OWNS_KEYS) issue_minus_delta(dp, columns);
    wgmma_commit();
    ping_pong.pass();
    // P.
    wgmma_wait<1>();
    scores.fence_operands();
    if (BIASED) smem.bias.make_logits(scores, arguments.scale, stage, tensors.rpb, arguments.rpb);
    const float scale_log2 = subtract_unfolded_lse(scores, columns, flags);
    if (!HIDES_KEYS && flags >> 8 * quarter & HIDES_SOME) mask.apply(scores);
    scores.fence_operands();
    if (EXP_BEFORE_DP) {
      exponentiate(scores, 0, scores.SIZE, scale_log2, columns);
      scores.fence_operands();
      yield_warp();  // or ptxas would move the wait up
    }
    // dS, for 16 halo tokens at a time.
    wgmma_wait<0>();
    dp.fence_operands();
#pragma unroll
    for (int first = 0; first < dp.SIZE; first += 8) {
      if (!EXP_BEFORE_DP) exponentiate(scores, first, first + 8, scale_log2, columns);
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        dp[i] = scores[i] * (OWNS_KEYS ? dp[i] : dp[i] - row_delta[i / 2 % 2]);
        // A hidden key's value may be NaN, so dS is masked and not S.
        if (HIDES_KEYS && !mask.shows(i)) dp[i] = 0;
      }
#pragma unroll
      for (int j = 0; j < 4 * GRADIENTS; ++j) {
        const int which = j % GRADIENTS, i = first + j / GRADIENTS * 2;
        Accumulator<TILE_N>& from = which ? scores : dp;
        u32& pair = weights[which][i / 8][i % 8 / 2];
        pair = Pack<T, 2>::from({from[i], from[i + 1]}).words[0];
        asm volatile("" : "+r"(pair));
      }
    }
  }

  __device__ void exponentiate(Accumulator<TILE_N>& scores, int first, int end, float scale_log2,
                               const HaloStatistics& columns) const {
#pragma unroll
    for (int i = first; i < end; ++i) {
      const float offset =
          OWNS_KEYS ? columns.exp_offset.of_score(i) : row_lse[i / 2 % 2].exp_offset;
      scores[i] = ex2_approx(fmaf(scores[i], scale_log2, offset));
    }
  }

  // Own tile OWN times the transpose of `other`, from that one's `first_row` on.
  template <int OWN, int N, int ROWS>
  __device__ void issue_own_times(Accumulator<N>& sums, const Tile<ROWS>& other,
                                  u32 first_row = 0) {
    // Or the compiler would hold each step's descriptor in registers, for the whole loop.
    auto own = smem.own[OWN].channels(0, half * 64);
    if (OWN >= OWN_IN_REGISTERS) own.address_over_16 = keep_in_register(own.address_over_16);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < k_steps(DIM<OWN>); ++i) {
      if constexpr (OWN < OWN_IN_REGISTERS) {
        wgmma<T>(sums, OWN ? second_own[i] : first_own[i], other.channels(i, first_row), i > 0);
      } else {
        wgmma<T>(sums, Tile<TILE_M>::channels(own, i), other.channels(i, first_row), i > 0);
      }
    }
  }

  // The descriptor reads the terms for both halves of K, and A is zero in the second.
  __device__ static void issue_minus_delta(Accumulator<TILE_N>& dp, const HaloStatistics& columns) {
    constexpr u32 TWO_ONES = 0x3f803f80;
    const UnswizzledDescriptor<0> terms(shared_address(columns.minus_delta));
    wgmma<bf16>(dp, {TWO_ONES, TWO_ONES, 0, 0}, terms);
  }

  // Returns the factor that the exponent's FMA must still apply.
  __device__ float subtract_unfolded_lse(Accumulator<TILE_N>& scores, const HaloStatistics& columns,
                                         u32 flags) const {
    float scale_log2 = pending_scale(arguments) * float(LOG2_E);
    if (OWNS_KEYS ? flags & HAS_UNFOLDED_LSE * 0x01010101 : !rows_are_folded) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) {
        const float lse =
            OWNS_KEYS ? columns.unfolded_lse.of_score(i) : row_lse[i / 2 % 2].unfolded;
        scores[i] = __fmul_rn(scores[i], pending_scale(arguments)) - lse;
      }
      scale_log2 = LOG2_E;
    }
    return scale_log2;
  }

  __device__ void issue_gradients(u32 stage) {
    wgmma_fence();
    const auto& halo = smem.stages[stage].halo;
#pragma unroll
    for (int i = 0; i < TILE_N / 16; ++i) wgmma<T>(gradient, weights[0][i], halo[0].tokens(i));
#pragma unroll
    for (int i = 0; i < OWNS_KEYS * TILE_N / 16; ++i)
      wgmma<T>(dv, weights[OWNS_KEYS][i], halo[1].tokens(i));
    wgmma_commit();
  }

  __device__ void finish_gradients(int stage) {
    wgmma_wait<0>();
    gradient.fence_operands();
    if (OWNS_KEYS) dv.fence_operands();
    release(stage);
  }

  __device__ u32 wait_for_stage() {
    const u32 stage = halo_state.stage;
    smem.halo_pipeline.consumer_wait(halo_state);
    fence_copies();
    halo_state.advance();
    return stage;
  }

  __device__ void release(int stage) {
    if (stage != NO_STAGE) smem.halo_pipeline.consumer_release(stage);
  }

  __device__ void release_own() {
    if (OWN_IN_REGISTERS < 2) smem.own_pipeline.consumer_release(0);
  }

  __device__ void epilogue() {
    store<0>(gradient, arguments.scale);
    if constexpr (OWNS_KEYS) store<1>(dv, 1);
  }

  // A hidden key meets its queries like any other. That touches only its own gradients.
  template <int I>
  __device__ void store(Sums<DIM<I>>& sums, float factor) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const i64 offset = smem.offsets[own_state.phase][I * OWNS_KEYS][own_row(r)];
      const bool is_shown =
          !(MASKED && OWNS_KEYS) || smem.own_is_shown[own_state.phase][own_row(r)];
      if (OWNS_EXTRA && tensors.parts[0]) {
        store_row<DIM<I>>(tensors.parts[I], offset, sums, r, factor);
      } else {
        store_row<DIM<I>>(tensors.gradients[I], offset, sums, r, factor, is_shown);
      }
    }
  }
};
