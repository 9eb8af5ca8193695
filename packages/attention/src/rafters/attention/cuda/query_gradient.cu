// The first half of the backward: dq, each query's statistics, and the parts of the bias gradient.
//
// It is split as the forward is, and has the same bounds. With the lse known it needs no second
// look at a score, so a warp holds only BATCH octets at a time.
#include "bias_gradient.cuh"

// Two panels each keep their own sums of the bias gradient. More take turns with one set.
constexpr int SETS = config::BIAS_GRADIENT && Box::PANELS == 2 ? 2 : 1;

// Those of one of this lane's queries: odd lanes have the second.
struct Numbers {
  float lse, grad_lse = 0;

  __device__ void read(const Tensors& tensors, const Strip& strip, const Visit& visit) {
    const auto number = [&](char* tensor, const View& view) {
      return load<1>(element<float>(tensor, strip.own_offset(view, visit, in_quad() % 2)))[0];
    };
    lse = number(tensors.lse, strip.arguments.lse);
    if (config::LSE_GRADIENT) grad_lse = number(tensors.grad_lse, strip.arguments.grad_lse);
  }
};

struct QueryGradient {
  const Own q, grad;
  Partner& partner;
  const Strip& strip;
  float lse[2], delta[2];
  Sums dq;

  // A query without keys gets an lse that makes every weight 0.
  __device__ void share_statistics(const Own& out, const Numbers& numbers, const Ring& ring) {
    dot_pairwise(delta, grad, out, partner);
    const int half = in_quad() % 2;
    const bool has_keys = numbers.lse != -infinity();
    const float own_lse = has_keys ? numbers.lse : infinity();
    const float own_delta = (half ? delta[1] : delta[0]) - (has_keys ? numbers.grad_lse : 0);
    const u32 offset = strip.own_offset(strip.arguments.statistics, ring.now, half);
    store_if((strip.first_chunk() < 2) & strip.exists(ring.now, half),
             element<float, 8>(ring.tensors.statistics, offset),
             Pack<float, 2>::from({own_lse, own_delta}));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lse[i] = __shfl_sync(ALL_LANES, own_lse, i, 4);
      if constexpr (config::LSE_GRADIENT) delta[i] = __shfl_sync(ALL_LANES, own_delta, i, 4);
    }
  }

  template <int N>
  __device__ void add(Panel& panel, int first_octet, BiasSums& bias) {
    float scores[N][4], slopes[N][4];
    dot<FIRST>(scores, q, panel.cursor);
    dot<SECOND>(slopes, grad, panel.cursor);
    partner.add(scores, slopes);
    panel.make_logits(scores, strip.arguments);
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        slopes[n][i] -= delta[i / 2];
        slopes[n][i] *= weight(scores[n][i], lse[i / 2], strip.arguments);
      }
      if constexpr (config::BIAS_GRADIENT) bias.add(first_octet + n, slopes[n]);
    }
    dq.add<FIRST>(slopes, panel.cursor);
    panel.advance<N>();
  }

  __device__ void add(Panel panel, BiasSums& bias) {
    constexpr int BATCH = config::BATCH, REST = Box::OCTETS % BATCH;
    constexpr int UNROLLED = IS_FLOAT && !config::BIAS_GRADIENT ? 1 : Box::OCTETS / BATCH;
    if constexpr (config::BIAS_GRADIENT && SETS < Box::PANELS) {
      bias.move_to(panel.entry, strip.arguments);
    }
#pragma unroll UNROLLED
    for (int n = 0; n < Box::OCTETS - REST; n += BATCH) {
      // A branch that is always taken. In one long run, ptxas reads so far ahead that it spills.
      if (SETS == 1 || blockIdx.z <= n) add<BATCH>(panel, n, bias);
    }
    if constexpr (REST > 0) add<REST>(panel, Box::OCTETS - REST, bias);
  }
};

extern "C" __global__ void __maxnreg__(config::REGISTERS)
    attention_query_gradient(const __grid_constant__ Tensors tensors,
                             const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  await_previous_kernel();
  release_next_kernel();
  Ring ring(strip, tensors);
  Feed<true, 0> grads(ring, tensors.grad, arguments.grad);
  Feed<config::OUT_PACKED, 1> outs(ring, tensors.out, arguments.out);
  Feed<config::Q_PACKED, 2> queries(ring, tensors.q, arguments.q);
  const auto refill = [&] { grads.refill(), outs.refill(), queries.refill(); };
  Numbers numbers;
  numbers.read(tensors, strip, ring.now);
  Bias::stage(tensors, arguments, strip.head);
  BiasSums bias[SETS];
  if constexpr (config::BIAS_GRADIENT) BiasSums::clear_tables(arguments);
  Partner partner(arguments, strip.slice);
  for (;; ring.advance()) {
    if (config::BIAS_GRADIENT && SETS == Box::PANELS && strip.is_busy(ring.now)) {
#pragma unroll
      for (int i = 0; i < SETS; ++i) bias[i].move_to(Box(ring).panel(i).entry, arguments);
    }
    ring.enter();
    const Own q = queries.take().rearranged(), grad = grads.take().rearranged();
    QueryGradient gradient = {q, grad, partner, strip};
    gradient.share_statistics(outs.take(), numbers, ring);
    grads.request(), outs.request(), queries.request();
    if (ring.has_next()) numbers.read(tensors, strip, ring.next);
    if (strip.is_busy(ring.now)) {
      const Box box(ring);
#pragma unroll SETS
      for (int i = 0; i < Box::PANELS; ++i) gradient.add(box.panel(i), bias[i % SETS]);
      refill();
      const float scale = arguments.scale;
      strip.write(gradient.dq, {scale, scale}, tensors.dq, arguments.dq, ring.now);
    } else {
      refill();
    }
    if (!ring.has_next()) break;
  }
  if constexpr (config::BIAS_GRADIENT) {
#pragma unroll
    for (BiasSums& set : bias) set.flush(arguments);
    BiasSums::write_part(tensors, arguments);
  }
}
