// Picks each token's experts and computes their weights, or with BACKWARD the logits' gradient.
//
// A few lanes take a token. Each sorts its experts' keys by a sorting network, and the lanes then
// take the best of their heads, K times. Bound by latency, and for many tokens by integer
// instructions.
#include "ranking.cuh"

__device__ inline void forward(Token& token) {
  float bias[OWN];
  token.load_logits();
  if constexpr (HAS_BIAS) token.load<BIAS_PACK>(bias, token.tensors.bias, token.args.bias_stride);
  constexpr bool NEEDS_SCORES = HAS_BIAS || !NORMALIZE || (KEPT_GROUPS < GROUPS && GROUP_TOP > 1);
  if constexpr (!SIGMOID && NEEDS_SCORES) token.reduce();

  // Without a bias, the logits rank as their scores would without rounding.
  Ranking ranking(token, [&](int i) {
    return HAS_BIAS ? token.score(token.logits[i]) + bias[i] : token.logits[i];
  });
  // NaN, +inf or only -inf make all of a softmax NaN, and then the first experts win.
  const bool is_nan =
      !SIGMOID && (NEEDS_SCORES ? isnan(token.row_sum) : !isfinite(value_of(ranking.best())));
  if constexpr (KEPT_GROUPS < GROUPS) ranking.drop_groups();
  Winners winners = ranking.winners();
  if (HAS_BIAS) winners.load_logits(token);
  winners.weigh(token);

#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    const int rank = Winners::rank(token, s);
    if (rank >= K || !token.exists) continue;
    const float weight = is_nan ? __int_as_float(0x7fffffff) : winners.weights[s];
    token.tensors.weights[token.at.offset(WEIGHTS, rank)] = weight * token.args.scale;
    token.tensors.experts[token.at.offset(EXPERT_IDS, rank)] = is_nan ? rank : winners.experts[s];
  }
}

// With l a winner's log score, it first finds the gradient of l.
__device__ inline void backward(Token& token) {
  const Tensors& tensors = token.tensors;
  Winners winners;
  float grads[SLOTS] = {};
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    const int rank = Winners::rank(token, s);
    if (rank >= K) continue;
    winners.experts[s] = min(u32(tensors.experts[token.at.offset(EXPERT_IDS, rank)]), EXPERTS - 1);
    grads[s] = tensors.weights[token.at.offset(WEIGHTS, rank)] * token.args.scale;
  }
  constexpr bool IS_DENSE = !SIGMOID && !NORMALIZE;  // every logit has a gradient
  if constexpr (IS_DENSE) token.load_logits(), token.reduce();
  winners.load_logits(token);
  winners.weigh(token);
  float dot = 0;
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    dot += Winners::rank(token, s) < K ? grads[s] * winners.weights[s] : 0;
  }
  dot = warp_sum<LANES>(dot);

  T* dlogits = tensors.dlogits + token.at.offsets[DLOGITS];
#pragma unroll
  for (int i = 0; i < OWN; i += PACK) {
    float values[PACK];
#pragma unroll
    for (int j = 0; j < PACK; ++j) {
      values[j] = IS_DENSE ? -dot * token.score(token.logits[i + j]) : 0;
    }
    if (token.exists && token.has(i)) {
      st_global(dlogits + token.first + i, Pack<T, PACK>::from(values));
    }
  }
  __syncwarp();  // the winners overwrite those
#pragma unroll
  for (int s = 0; s < SLOTS; ++s) {
    float gradient = winners.weights[s] * (SIGMOID && !NORMALIZE ? grads[s] : grads[s] - dot);
    if (SIGMOID) gradient *= rcp_approx(1 + expf(winners.logits[s]));
    if (token.exists && Winners::rank(token, s) < K) {
      st_global(dlogits + winners.experts[s], Pack<T, 1>::from({gradient}));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route_tokens(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  Token token = {tensors, args};
  pdl_wait();
  pdl_launch_dependents();
  BACKWARD ? backward(token) : forward(token);
}
