// The first half of the backward: dQ, each query's lse and delta, and parts of the bias gradient.
//
// Its work is split as the forward's, and it has the same bounds. With the lse known it uses each
// score once, so a warp holds only STEP_TILES n-tiles at a time.
#include "bias_gradient.cuh"

// Two panels each keep their own sums of the bias gradient. More than two share one set.
constexpr int SETS = BIAS_GRADIENT && Box::PANELS == 2 ? 2 : 1;

// Of one of this lane's two queries: odd lanes have the second.
struct LseInputs {
  float lse, grad_lse = 0;

  __device__ void read(const Tensors& tensors, const Strip& strip, const Iteration& iter) {
    const auto scalar = [&](char* tensor, const Strides& strides) {
      return ld_global<1>(
          element<float>(tensor, strip.own_offset(strides, iter, quad_lane() % 2)))[0];
    };
    lse = scalar(tensors.lse, strip.arguments.lse);
    if (LSE_GRADIENT) grad_lse = scalar(tensors.grad_lse, strip.arguments.grad_lse);
  }
};

struct QueryGradient {
  const OwnTile q, grad;
  SplitD& split_d;
  const Strip& strip;
  float lse[2], delta[2];
  Accumulator dq;

  // Computes delta = dO . O - dlse, and stores it with the lse for the key pass. A query without
  // keys gets an lse that makes every probability 0.
  __device__ void share_statistics(const OwnTile& out, const LseInputs& lse_inputs,
                                   const HaloBuffer& buffer) {
    row_dots(delta, grad, out, split_d);
    const int r = quad_lane() % 2;
    const bool has_keys = lse_inputs.lse != -infinity();
    const float own_lse = has_keys ? lse_inputs.lse : infinity();
    const float own_delta = (r ? delta[1] : delta[0]) - (has_keys ? lse_inputs.grad_lse : 0);
    const u32 offset = strip.own_offset(strip.arguments.statistics, buffer.now, r);
    st_global_if((strip.first_chunk() < 2) & strip.exists(buffer.now, r),
                 element<float, 8>(buffer.tensors.statistics, offset),
                 Pack<float, 2>::from({own_lse, own_delta}));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lse[i] = __shfl_sync(FULL_MASK, own_lse, i, 4);
      if constexpr (LSE_GRADIENT) delta[i] = __shfl_sync(FULL_MASK, own_delta, i, 4);
    }
  }

  // S = Q K^T and dP = dO V^T; then dS = P (dP - delta), and dQ += dS K.
  template <int N>
  __device__ void add(Panel& panel, int first_n_tile, BiasSums& bias) {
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
      if constexpr (BIAS_GRADIENT) bias.add(first_n_tile + n, dscores[n]);
    }
    dq.add<FIRST>(dscores, panel.iterator);
    panel.advance<N>();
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
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_query_gradient(const __grid_constant__ Tensors tensors,
                             const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  pdl_wait();
  pdl_launch_dependents();
  HaloBuffer buffer(strip, tensors);
  OwnTileLoader<true, 0> grads(buffer, tensors.grad, arguments.grad);
  OwnTileLoader<OUT_PACKED, 1> outs(buffer, tensors.out, arguments.out);
  OwnTileLoader<Q_PACKED, 2> queries(buffer, tensors.q, arguments.q);
  const auto refill = [&] { grads.refill(), outs.refill(), queries.refill(); };
  LseInputs lse_inputs;
  lse_inputs.read(tensors, strip, buffer.now);
  Bias::stage(tensors, arguments, strip.head);
  BiasSums bias[SETS];
  if constexpr (BIAS_GRADIENT) BiasSums::clear_tables(arguments);
  SplitD split_d(arguments, strip.d_split);
  for (;; buffer.advance()) {
    if (BIAS_GRADIENT && SETS == Box::PANELS && strip.is_busy(buffer.now)) {
#pragma unroll
      for (int i = 0; i < SETS; ++i) bias[i].move_to(Box(buffer).panel(i).entry, arguments);
    }
    buffer.enter();
    const OwnTile q = queries.take().rearranged(), grad = grads.take().rearranged();
    QueryGradient gradient = {q, grad, split_d, strip};
    gradient.share_statistics(outs.take(), lse_inputs, buffer);
    grads.prefetch(), outs.prefetch(), queries.prefetch();
    if (buffer.has_next()) lse_inputs.read(tensors, strip, buffer.next);
    if (strip.is_busy(buffer.now)) {
      const Box box(buffer);
#pragma unroll SETS
      for (int i = 0; i < Box::PANELS; ++i) gradient.add(box.panel(i), bias[i % SETS]);
      refill();
      const float scale = arguments.scale;
      strip.write(gradient.dq, {scale, scale}, tensors.dq, arguments.dq, buffer.now);
    } else {
      refill();
    }
    if (!buffer.has_next()) break;
  }
  if constexpr (BIAS_GRADIENT) {
#pragma unroll
    for (BiasSums& set : bias) set.flush(arguments);
    BiasSums::write_part(tensors, arguments);
  }
}
