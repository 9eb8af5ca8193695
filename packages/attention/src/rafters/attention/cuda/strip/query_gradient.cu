// The backward's query pass: dQ, parts of the bias gradient, and what the key pass needs.
//
// Its work is split as the forward's, and it has the same bounds. With the lse known it uses each
// score once, so a warp holds only STEP_TILES n-tiles at a time. If its registers hold the
// WHOLE_BOX, it takes delta from that instead, and does not read O.
// With SAVED_SCORES it leaves P and dS for the key pass, and else each query's lse and delta.
#include "bias_gradient.cuh"
#include "saved_scores.cuh"
#include "statistics.cuh"

// Two panels each keep their own sums of the bias gradient. More than two share one set.
constexpr int SETS = BIAS_GRADIENT && Box::PANELS == 2 ? 2 : 1;

// Only small windows save their scores, so their sums are short. A key pass that computes dP again
// must get the same bits, or delta would not cancel.
constexpr Tf32 DP_MODE = SAVED_SCORES ? Tf32::UNPROMOTED : Tf32::ROUNDED;
constexpr Tf32 WHOLE_DQ_MODE = SAVED_SCORES ? Tf32::UNPROMOTED : Tf32::TRUNCATED;

// Whether dP has a basic block of its own. A long box of wide tokens would spill without.
constexpr bool DP_FIRST = ALTERNATES || (WHOLE_BOX && TOKEN_BYTES > 128 && Box::N_TILES > 8);

// Whether the stores of dQ follow the loads of late rows, and so hide their latency. The others
// seldom have late rows, and would spill.
constexpr bool STORES_LAST = TOKEN_BYTES > 64 && !ALTERNATES && (D_SPLITS > 1 || !WHOLE_BOX);

// Of a box that is one panel. They pass through shared memory, so that whole sectors are written.
template <int N>
__device__ void save_scores(const float (&p)[N][4], const float (&ds)[N][4], const Box& box,
                            const Panel& panel, const SplitD& split_d) {
  const Strip& strip = box.buffer.strip;
  char* slots = split_d.scratch() + quad_index() * (SAVED_BYTES + 16);  // against bank conflicts
#pragma unroll
  for (int turn = 0; turn < 2 / D_SPLITS; ++turn) {
    const int r = D_SPLITS > 1 ? strip.d_split : turn;  // two warps take 8 queries each
    const auto of_query = [&](const float (&x)[4], int c) {
      return D_SPLITS > 1 ? select(r, x[2 + c], x[c]) : x[2 * turn + c];
    };
    __syncwarp();
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int column = box.columns.first + quad_lane() + 4 * c;
        const u32 offset = slot_offset(box.rows.first + n, column);
        const Slot slot = Slot::from({of_query(p[n], c), of_query(ds[n], c)});
        const u32 visible = r * panel.visible[2 + c] + !r * panel.visible[c];
        const u32 address = shared_address(slots) + offset;
        if (visible >> n & 1) {
          IS_FLOAT ? st_shared(address, slot.words[0] | u64(slot.words[IS_FLOAT]) << 32)
                   : st_shared(address, slot.words[0]);
        }
      }
    }
    __syncwarp();
    const u32 first = strip.own_offset(strip.arguments.saved, box.buffer.now, r, quad_lane());
    Chunk* target = element<Chunk>(box.buffer.tensors.saved, first);
#pragma unroll
    for (int i = 0; i < SAVED_BYTES / 16; i += 4) {
      const int chunk = min(i + quad_lane(), SAVED_BYTES / 16 - 1);
      st_global_if(strip.exists(box.buffer.now, r) & (chunk == i + quad_lane()),
                   reinterpret_cast<T*>(target + i),
                   staged_chunk(slots - shared_memory, chunk * 16));
    }
  }
  __syncwarp();
}

struct QueryGradient {
  const OwnTile q, grad;
  SplitD& split_d;
  const Strip& strip;
  float lse[2], delta[2];
  Accumulator dq;

  // delta = dO . O - dlse.
  __device__ void find_delta(const OwnTile& out, const LseInputs& inputs,
                             const HaloBuffer& buffer) {
    row_dots(delta, grad, out, [&](float (&sums)[2][4]) { split_d.add(sums); });
    const float own_lse = inputs.lse;
    const float own_delta = (quad_lane() % 2 ? delta[1] : delta[0]) - inputs.grad_lse;
    save_statistics(own_lse, own_delta, buffer.tensors, strip, buffer.now);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lse[i] = __shfl_sync(FULL_MASK, own_lse, i, 4);
      if constexpr (LSE_GRADIENT) delta[i] = __shfl_sync(FULL_MASK, own_delta, i, 4);
    }
  }

  // S = Q K^T and dP = dO V^T; then dS = P (dP - delta), and dQ += dS K.
  template <int N, class AnyPanel>
  __device__ void add(AnyPanel& panel, int first_n_tile, BiasSums& bias) {
    float scores[N][4], dscores[N][4];
    mma_nt<FIRST>(scores, q, panel.iterator);
    mma_nt<SECOND>(dscores, grad, panel.iterator);
    split_d.add(scores, dscores);
    panel.make_logits(scores, strip.arguments);
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        dscores[n][i] -= delta[i / 2];
        dscores[n][i] *= probability(scores[n][i], lse[i / 2], strip.arguments);
      }
      if constexpr (BIAS_GRADIENT && is_same<AnyPanel, Panel>)
        bias.add(first_n_tile + n, dscores[n]);
    }
    dq.add<FIRST>(dscores, panel.iterator);
    panel.template advance<N>();
  }

  __device__ void add(Panel panel, BiasSums& bias) {
    constexpr int REST = Box::N_TILES % STEP_TILES;
    constexpr int UNROLLED = IS_FLOAT && !BIAS_GRADIENT ? 1 : Box::N_TILES / STEP_TILES;
    if constexpr (BIAS_GRADIENT && SETS < Box::PANELS) {
      bias.move_to(panel.entry, strip.arguments);
    }
#pragma unroll UNROLLED
    for (int n = 0; n < Box::N_TILES - REST; n += STEP_TILES) {
      // A branch that is always taken. In one long basic block, ptxas hoists loads until it spills.
      if (SETS == 1 || blockIdx.z <= n) add<STEP_TILES>(panel, n, bias);
    }
    if constexpr (REST > 0) add<REST>(panel, Box::N_TILES - REST, bias);
  }

  // The same for a WHOLE_BOX whose dP is known, with delta from that.
  template <int N>
  __device__ void add_all(float (&dscores)[N][4], const Box& box, const LseInputs& inputs,
                          BiasSums& bias, auto refill) {
    const Panel panel = box.panel(0);
    float scores[N][4];
    mma_nt<FIRST>(scores, q, panel.iterator);
    split_d.add_in_turns(scores);
    panel.make_logits(scores, strip.arguments);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      lse[r] = __shfl_sync(FULL_MASK, inputs.lse, r, 4);
      float dot = 0, sum = 0;
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        float& p = scores[i / 2][2 * r + i % 2];
        p = probability(p, lse[r], strip.arguments);
        dot = fmaf(p, dscores[i / 2][2 * r + i % 2], dot), sum += p;
      }
      delta[r] = inputs.delta(r, dot, sum);
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) dscores[n][i] = scores[n][i] * (dscores[n][i] - delta[i / 2]);
      if constexpr (BIAS_GRADIENT) bias.add(n, dscores[n]);
    }
    if constexpr (SAVED_SCORES) {
      save_scores(scores, dscores, box, panel, split_d);
    } else {
      save_statistics(inputs.lse, quad_lane() % 2 ? delta[1] : delta[0], box.buffer.tensors, strip,
                      box.buffer.now);
    }
    refill();
    // A branch that is always taken, or ptxas would put the refill behind the bias gradient's sums.
    if (IS_FLOAT || !BIAS_GRADIENT || gridDim.y == 1)
      dq.add<FIRST, WHOLE_DQ_MODE>(dscores, panel.iterator);
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_query_gradient(const __grid_constant__ Tensors tensors,
                             const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  pdl_wait();
  pdl_launch_dependents();
  HaloBuffer buffer(strip, tensors);
  OwnTileLoader<DV, true, 0> grads(buffer, tensors.grad, arguments.grad);
  conditional_t<WHOLE_BOX, NoLoader, OwnTileLoader<DV, OUT_PACKED, 2>> outs(buffer, tensors.out,
                                                                            arguments.out);
  OwnTileLoader<D, Q_PACKED, 1> queries(buffer, tensors.q, arguments.q);
  const auto refill = [&] { grads.refill(), outs.refill(), queries.refill(); };
  LseInputs lse_inputs;
  lse_inputs.read(tensors, strip, buffer.now);
  Bias::stage(tensors, arguments, strip.head);
  BiasSums bias[SETS];
  if constexpr (BIAS_GRADIENT) BiasSums::clear_tables(arguments);
  SplitD split_d(arguments.split_d_start);
  for (;; buffer.advance()) {
    if (BIAS_GRADIENT && SETS == Box::PANELS && strip.is_busy(buffer.now)) {
#pragma unroll
      for (int i = 0; i < SETS; ++i)
        bias[i].move_to(Box(buffer).unmasked_panel(i).entry, arguments);
    }
    buffer.enter();
    const OwnTile q = queries.take().rearranged(), grad = grads.take().rearranged();
    QueryGradient gradient = {q, grad, split_d, strip};
    const LseInputs inputs = lse_inputs.guarded();
    if constexpr (!WHOLE_BOX) gradient.find_delta(outs.take(), inputs, buffer);
    grads.prefetch(), outs.prefetch(), queries.prefetch();
    if (buffer.has_next()) lse_inputs.read(tensors, strip, buffer.next);
    float dscores[Box::N_TILES][4];
    const auto find_dscores = [&] {
      mma_nt<SECOND, DP_MODE>(dscores, grad, Box(buffer).unmasked_panel(0).iterator);
      split_d.add_in_turns(dscores);
    };
    const auto write = [&] {
      const float scale = arguments.scale;
      strip.write<D>(gradient.dq, {scale, scale}, tensors.dq, arguments.dq, buffer.now);
    };
    if (DP_FIRST && strip.is_busy(buffer.now)) find_dscores();
    buffer.switch_to_keys();
    if (strip.is_busy(buffer.now)) {
      const Box box(buffer);
      if constexpr (WHOLE_BOX) {
        if constexpr (!DP_FIRST) find_dscores();
        gradient.add_all(dscores, box, inputs, bias[0], refill);
      } else {
#pragma unroll SETS
        for (int i = 0; i < Box::PANELS; ++i) gradient.add(box.panel(i), bias[i % SETS]);
        if constexpr (HAS_EXTRA) {
#pragma unroll 1
          for (ExtraPanel panel = ExtraKeys{strip, buffer.now}.panel(); panel.left > 0;)
            gradient.add<2>(panel, 0, bias[0]);
        }
        refill();
      }
      if constexpr (!STORES_LAST) write();
    } else {
      refill();
    }
    if constexpr (STORES_LAST) {
      if (buffer.has_next()) buffer.fetch_late();
      if (strip.is_busy(buffer.now)) write();
    }
    if (!buffer.has_next()) break;
    if constexpr (!STORES_LAST) buffer.fetch_late();
  }
  if constexpr (BIAS_GRADIENT) {
#pragma unroll
    for (BiasSums& set : bias) set.flush(arguments);
    BiasSums::write_part(tensors, arguments);
  }
}
