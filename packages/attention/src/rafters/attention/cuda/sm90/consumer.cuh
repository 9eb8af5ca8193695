// A consumer warpgroup takes 64 queries of each work tile through all of its key tiles.
#pragma once
#include "softmax.cuh"
#include "storage.cuh"

// At head dim 64 a tile's softmax takes longer than its products.
constexpr bool IS_BOUND_BY_SOFTMAX = D == 64;

// A thread holds two rows of the query tile: r is 0 or 1.
__device__ inline u32 own_row(int r) { return (warp_index() - 4) * 16 + lane_index() / 4 + 8 * r; }

// Ping-pong scheduling: the two warpgroups issue their products in turn, so that one's softmax runs
// beside the other's `wgmma`. At head dim 128, waiting for the tensor cores has the same effect.
struct PingPong {
  u32 warpgroup = warp_uniform(threadIdx.x / WARPGROUP);  // 1 or 2, and its named barrier

  __device__ PingPong() {
    if (warpgroup == 2) pass();
  }

  __device__ void wait() const {
    if (IS_BOUND_BY_SOFTMAX) bar_sync<2 * WARPGROUP>(warpgroup);
  }

  __device__ void pass() const {
    if (IS_BOUND_BY_SOFTMAX) bar_arrive<2 * WARPGROUP>(3 - warpgroup);
  }
};

// A bit for each of the thread's scores in a key tile, as the producer wrote them.
struct Mask {
  static constexpr int BITS = TILE_N / 4, WORDS = sizeof(Bits) / 4;

  u32 visible[2][WORDS];  // ptxas tests seven bits at once only in words that were loaded singly
  bool hides_none;        // of the warp's scores

  __device__ Mask(const SharedStorage& smem, u32 stage) {
    u32 hidden = 0;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i) {
      const int r = i % 2, word = i / 2;
      const Bits* bits = smem.masks[stage][own_row(r)].lanes + lane_index() % 4;
      visible[r][word] = reinterpret_cast<const u32*>(bits)[word];
      hidden |= ~visible[r][word] & u32(ALL_BITS >> 32 * word);
    }
    hides_none = __all_sync(FULL_MASK, hidden == 0);
  }

  // Applies bits FIRST to END - 1 of both rows.
  template <int FIRST, int END>
  __device__ void apply(Accumulator<TILE_N>& scores) const {
#pragma unroll
    for (int i = 2 * FIRST; i < (END + 7) / 8 * 16; ++i) {  // a byte of each row in turn
      const int r = i / 8 % 2, bit = i / 16 * 8 + i % 8;
      if (bit >= END) continue;
      float& score = scores[bit / 2 * 4 + r * 2 + bit % 2];
      score = visible[r][bit / 32] >> bit % 32 & 1 ? score : -infinity();
    }
  }
};

struct Consumer {
  // These bits of a mask are applied while P V runs; the rest, between the exponentials.
  static constexpr int EARLY_BITS = IS_BOUND_BY_SOFTMAX ? Mask::BITS / 16 * 8 : Mask::BITS;

  const Tensors& tensors;
  const Arguments& arguments;
  SharedStorage& smem;
  const PingPong ping_pong = {};
  QPipeline::State q_state = {};
  KvPipeline::State kv_state = {};
  u32 q_fragments[D / 16][4];  // if Q_IN_REGISTERS
  Accumulator<TILE_N> scores;
  Probabilities p;
  Accumulator<D> out;

  __device__ void run() {
    for (;; q_state.advance()) {
      smem.q_pipeline.consumer_wait(q_state);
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
    finish_qk<0, Mask::BITS>(stage, Mask(smem, stage), steps == 1);
    softmax.start(scores, p);
    stage = wait_for_stage();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      // Issue S = Q K^T for this tile, and O += P V for the one before.
      const Mask mask(smem, stage);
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
    kv_state.advance();
    return stage;
  }

  __device__ void load_q_fragments() {
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      const u32 offset = swizzled(own_row(i % 2), i / 2 % 8) + lane_index() % 4 * 4;
      q_fragments[i / 4][i % 4] = *reinterpret_cast<const u32*>(smem.queries[0][i / 16] + offset);
    }
    smem.q_pipeline.consumer_release(0);
  }

  __device__ void issue_qk(u32 stage) {
    const u32 rows = (ping_pong.warpgroup - 1) * 64 * SWIZZLE_BYTES;
    const SmemDescriptor<false> q(shared_address(smem.queries[q_state.stage]) + rows);
    const SmemDescriptor<false> k(shared_address(smem.stages[stage]));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const auto keys = k.plus_bytes(i / 4 * KEY_BOX_BYTES).k_step(i % 4);
      if constexpr (Q_IN_REGISTERS) {
        wgmma<T>(scores, q_fragments[i], keys, i > 0);
      } else {
        wgmma<T>(scores, q.plus_bytes(i / 4 * QUERY_BOX_BYTES).k_step(i % 4), keys, i > 0);
      }
    }
    wgmma_commit();
  }

  // Waits for the scores, which PENDING later groups follow, and applies the mask's first BITS.
  template <int PENDING, int BITS>
  __device__ void finish_qk(u32 stage, const Mask& mask, bool is_last) {
    wgmma_wait<PENDING>();
    scores.fence_operands();
    smem.kv_pipeline.consumer_release(stage);
    if (!Q_IN_REGISTERS && is_last) smem.q_pipeline.consumer_release(q_state.stage);
    if constexpr (!FOLD_SCALE) {
#pragma unroll
      for (float& score : scores.values) score = __fmul_rn(score, arguments.scale);
    }
    if (!mask.hides_none) mask.apply<0, BITS>(scores);
    scores.fence_operands();
  }

  __device__ void issue_pv(u32 stage, bool accumulate) {
    const SmemDescriptor<true, KEY_BOX_BYTES> v(shared_address(smem.stages[stage]));
    out.fence_operands();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < TILE_N / 16; ++i) wgmma<T>(out, p[i], v.k_step(i), accumulate || i > 0);
    wgmma_commit();
  }

  __device__ void finish_pv(u32 stage) {
    wgmma_wait<0>();
    out.fence_operands();
    smem.kv_pipeline.consumer_release(stage);
  }

  __device__ void write(OutputOffsets at, int r, float row_sum, float lse) {
    const int quad_lane = lane_index() % 4;
    const float inverse = row_sum == 0 ? 0 : rcp_approx(row_sum);
#pragma unroll
    for (int channel = 0; channel < D; channel += 32) {
      Pack<T, 8> chunk;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = channel / 2 + 4 * j + 2 * r;
        chunk.words[j] = Pack<T, 2>::from({out[i] * inverse, out[i + 1] * inverse}).words[0];
      }
      transpose_in_quad(chunk.words);
      st_global_if(at.out >= 0, tensors.out + at.out + channel + quad_lane * 8, chunk);
    }
    st_global_if((at.out >= 0) & (quad_lane == 0), tensors.lse + at.lse,
                 Pack<float, 1>::from({lse}));
  }
};
