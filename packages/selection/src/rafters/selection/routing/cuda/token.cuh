// The parameters of route.cu, which launch.py fills, and what is computed from a token's logits.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/keys.cuh>
#include <rafters/rows/layout.cuh>

// Those that a call lacks are null.
struct Tensors {
  const T* logits;
  float* weights;  // or in a backward, their gradient
  int* experts;
  T* dlogits;
  const Bias* bias;
};

enum { LOGITS, WEIGHTS, EXPERT_IDS, DLOGITS, STRIDED };

struct Arguments {
  i64 sizes[AXES];  // of the batch axes
  RowStrides<AXES> strides[STRIDED];
  i64 bias_stride;
  u32 tokens;
  float scale;
};

// LANES lanes take a token, and GROUP_LANES of them a group. Each holds OWN neighbouring experts,
// and then the winners of every LANES-th rank.
constexpr int GROUP_SIZE = EXPERTS / GROUPS, SLOTS = (K + LANES - 1) / LANES;
constexpr bool IS_FULL = LANES * OWN == EXPERTS;

__device__ inline float fast_exp(float x) { return ex2_approx(x * float(LOG2_E)); }

struct Token {
  const Tensors& tensors;
  const Arguments& args;
  const u32 index = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const bool exists = index < args.tokens;
  const RowOffsets<STRIDED, UNIT_STRIDE> at{args, exists ? index : 0};
  const int lane = threadIdx.x % LANES, group = lane / GROUP_LANES;
  const int first = first_of(lane);
  float logits[OWN];
  float row_max, row_sum;  // of a softmax, if `reduce` has run

  __device__ static int first_of(int lane) {
    return lane / GROUP_LANES * GROUP_SIZE + lane % GROUP_LANES * OWN;
  }

  __device__ bool has(int i) const {
    return IS_FULL || (group < GROUPS && lane % GROUP_LANES * OWN + i < GROUP_SIZE);
  }

  // This lane's part of a row. What it lacks reads as -inf.
  template <int VECTOR, class U>
  __device__ void load(float (&values)[OWN], const U* row, i64 stride) const {
#pragma unroll
    for (int i = 0; i < OWN; i += VECTOR) {
      auto pack = Pack<U, VECTOR>::filled(-infinity());
      if (has(i)) pack = ld_global<VECTOR>(row + (first + i) * stride);
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) values[i + j] = pack[j];
    }
  }

  __device__ void load_logits() {
    load<PACK>(logits, tensors.logits + at.offsets[LOGITS], at.strides[LOGITS]);
  }

  __device__ void reduce() {
    row_max = logits[0], row_sum = 0;
#pragma unroll
    for (int i = 1; i < OWN; ++i) row_max = fmaxf(row_max, logits[i]);
    row_max = warp_max<LANES>(fmaxf(row_max, -infinity()));
#pragma unroll
    for (int i = 0; i < OWN; ++i) row_sum += fast_exp(logits[i] - row_max);
    row_sum = warp_sum<LANES>(row_sum);
  }

  __device__ float score(float logit) const {
    return SIGMOID ? rcp_approx(1 + fast_exp(-logit))
                   : fast_exp(logit - row_max) * rcp_approx(row_sum);
  }
};

// A lane's share of the winners, with their weights before the scale.
struct Winners {
  int experts[SLOTS];
  float logits[SLOTS], weights[SLOTS];

  __device__ static int rank(const Token& token, int slot) { return slot * LANES + token.lane; }

  __device__ void load_logits(const Token& token) {
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      logits[s] = -infinity();
      if (rank(token, s) < K) {
        logits[s] = ld_global<1>(token.tensors.logits + token.at.offset(LOGITS, experts[s]))[0];
      }
    }
  }

  // A sigmoid is exp(min(x, 0)) / (1 + exp(-|x|)). Under NORMALIZE the largest exponent is taken
  // off, so scores that would underflow keep their ratios.
  __device__ void weigh(const Token& token) {
    float exponents[SLOTS], top = SIGMOID || NORMALIZE ? 0 : token.row_max;
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) exponents[s] = SIGMOID ? fminf(logits[s], 0) : logits[s];
    if constexpr (NORMALIZE) {
      top = exponents[0];
#pragma unroll
      for (int s = 1; s < SLOTS; ++s) top = fmaxf(top, exponents[s]);
      top = warp_max<LANES>(fmaxf(top, -infinity()));
    }
    float sum = 0;
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      weights[s] = expf(exponents[s] - top);
      if (SIGMOID) weights[s] *= rcp_approx(1 + fast_exp(-fabsf(logits[s])));
      sum += weights[s];
    }
    sum = NORMALIZE ? warp_sum<RANK_LANES>(sum) : SIGMOID ? 1 : token.row_sum;
    const float inverse = rcp_approx(sum);
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {  // with a Newton step, so that a lone weight is exactly 1
      const float quotient = weights[s] * inverse;
      weights[s] = fmaf(fmaf(-quotient, sum, weights[s]), inverse, quotient);
    }
  }
};
