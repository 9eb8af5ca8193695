// A consumer warpgroup takes 64 queries of each work tile through all of its key tiles.
#pragma once
#include "../ping_pong.cuh"
#include "arguments.cuh"
#include "softmax.cuh"
#include "storage.cuh"

// Up to head dim 64, a tile's softmax takes longer than its products.
constexpr bool IS_BOUND_BY_SOFTMAX = BOXES == 1;

struct VotedMask : Mask {
  bool hides_none;  // of the warp's scores

  __device__ VotedMask(const SharedStorage& smem, u32 stage)
      : Mask(smem.masks[stage], smem.key_mask.shown, stage) {
    u32 hidden = 0;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i) {
      hidden |= ~visible[i % 2][i / 2] & u32(ALL_BITS >> i / 2 * 32);
    }
    hides_none = __all_sync(FULL_MASK, hidden == 0);
  }
};

struct Consumer {
  // These bits of a mask are applied while P V runs; the rest, between the exponentials.
  static constexpr int EARLY_BITS = IS_BOUND_BY_SOFTMAX ? Mask::BITS / 16 * 8 : Mask::BITS;

  const Tensors& tensors;
  const Arguments& arguments;
  SharedStorage& smem;
  // At wider heads, waiting for the tensor cores has the same effect.
  const PingPong<IS_BOUND_BY_SOFTMAX> ping_pong = {};
  QPipeline::State q_state = {};
  KvPipeline::State kv_state = {};
  Fragments<D> q_fragments;  // if Q_IN_REGISTERS
  Accumulator<TILE_N> scores;
  Probabilities p;
  Sums<DV> out;

  __device__ void run() {
    for (;; q_state.advance()) {
      smem.q_pipeline.consumer_wait(q_state);
      fence_copies();
      const int steps = warp_uniform(smem.steps[q_state.stage]);
      if (steps == 0) break;
      mainloop(steps, smem.outputs[q_state.phase][q_state.stage]);
    }
  }

 private:
  // Stages arrive in the order K0, K1, V0, K2, V1, ...
  __device__ void mainloop(int steps, const OutputOffsets* outputs) {
    // Prologue: the first key tile's scores and softmax.
    Softmax softmax = {FOLD_SCALE ? arguments.scale : 1};
    if (Q_IN_REGISTERS) load_q_fragments();
    u32 stage = wait_for_stage();
    issue_qk(stage);
    finish_qk<0, Mask::BITS>(stage, VotedMask(smem, stage), steps == 1);
    softmax.start(scores, p);
    stage = wait_for_stage();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      // Issue S = Q K^T for this tile, and O += P V for the one before.
      const VotedMask mask(smem, stage);
      ping_pong.wait();
      issue_qk(stage);
      const u32 v_stage = wait_for_stage();
      issue_pv(v_stage, step > 1);
      // Mask S while P V runs.
      finish_qk<1, EARLY_BITS>(stage, mask, step == steps - 1);
      ping_pong.pass();
      stage = wait_for_stage();
      // Once P V has read the old P, compute the new one.
      finish_pv(v_stage);
      softmax.update(scores, p, out, [&] { mask.apply<EARLY_BITS, Mask::BITS>(scores); });
    }
    // Epilogue: the last P V, then O / row_sum and the lse.
    issue_pv(stage, steps > 1);
    const float row_sum[2] = {warp_sum<4>(softmax.row_sum[0]), warp_sum<4>(softmax.row_sum[1])};
    finish_pv(stage);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      write(outputs[own_row(r)], r, row_sum[r], softmax.lse(r, row_sum[r]));
    }
  }

  __device__ u32 wait_for_stage() {
    const u32 stage = kv_state.stage;
    smem.kv_pipeline.consumer_wait(kv_state);
    fence_copies();
    kv_state.advance();
    return stage;
  }

  __device__ void load_q_fragments() {
    smem.queries[0].load_fragments(q_fragments);
    smem.q_pipeline.consumer_release(0);
  }

  __device__ void issue_qk(u32 stage) {
    const u32 first_row = (ping_pong.warpgroup - 1) * 64;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < k_steps(D); ++i) {
      const auto keys = smem.stages[stage].channels(i);
      if constexpr (Q_IN_REGISTERS) {
        wgmma<T>(scores, q_fragments[i], keys, i > 0);
      } else {
        wgmma<T>(scores, smem.queries[q_state.stage].channels(i, first_row), keys, i > 0);
      }
    }
    wgmma_commit();
  }

  // Waits for the scores, which PENDING later groups follow, and applies the mask's first BITS.
  template <int PENDING, int BITS>
  __device__ void finish_qk(u32 stage, const VotedMask& mask, bool is_last) {
    wgmma_wait<PENDING>();
    scores.fence_operands();
    if (BIASED) smem.bias.make_logits(scores, arguments.scale, stage, tensors.rpb, arguments.rpb);
    smem.kv_pipeline.consumer_release(stage);
    if (!Q_IN_REGISTERS && is_last) smem.q_pipeline.consumer_release(q_state.stage);
    if constexpr (!FOLD_SCALE && !BIASED) {
#pragma unroll
      for (float& score : scores.values) score = __fmul_rn(score, arguments.scale);
    }
    if (!mask.hides_none) mask.apply<0, BITS>(scores);
    scores.fence_operands();
  }

  __device__ void issue_pv(u32 stage, bool accumulate) {
    const Tile<TILE_N>& v = smem.stages[stage];
    out.fence_operands();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < TILE_N / 16; ++i) wgmma<T>(out, p[i], v.tokens(i), accumulate || i > 0);
    wgmma_commit();
  }

  __device__ void finish_pv(u32 stage) {
    wgmma_wait<0>();
    out.fence_operands();
    smem.kv_pipeline.consumer_release(stage);
  }

  __device__ void write(OutputOffsets at, int r, float row_sum, float lse) {
    store_row<DV>(tensors.out, at.out, out, r, row_sum == 0 ? 0 : rcp_approx(row_sum));
    st_global_if((at.out >= 0) & (lane_index() % 4 == 0), tensors.lse + at.lse,
                 Pack<float, 1>::from({lse}));
  }
};
