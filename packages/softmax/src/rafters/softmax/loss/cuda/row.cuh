// What is computed once for a row: its results, and the coefficients of its gradient.
#pragma once
#include "arguments.cuh"
#include "partial.cuh"

struct Row {
  const Tensors& tensors;
  const Arguments& args;
  const i64 index;
  const RowOffsets<STRIDED, UNIT_STRIDE> at{args, u64(index)};
  const i64 target = tensors.target[at.offsets[TARGET]];
  const bool is_counted = target != args.ignore_index;
  const i64 target_column = target - args.first_class;
  const bool has_target = is_counted && u64(target_column) < u64(args.classes);
  const float grad_loss = IS_LOSS && !FORWARD ? tensors.grad[at.offsets[GRAD]] : 1;
  float row_max, row_sum, target_logit, moment, weight_sum;  // as reference.py defines them

  // The store makes this thread wait for the logit now, before a gradient can take its place.
  __device__ void fetch_target_logit() {
    target_logit = 0;
    if (has_target) {
      target_logit =
          capped(ld_global<1>(tensors.logits + at.offset(LOGITS, target_column))[0], args);
    }
    statistic(2) = target_logit;
  }

  // A target that is no class makes all of its row's results NaN.
  __device__ void set(const Partial& whole) {
    row_max = whole.row_max, moment = whole.moment * (2 * args.scale.fp32);
    row_sum = IS_PART || has_target ? whole.row_sum : __int_as_float(0x7fffffff);
    weight_sum = whole.weight_sum;
  }

  __device__ void load_statistics() {
    row_max = statistic(0), row_sum = statistic(1);
    moment = statistic(3), weight_sum = statistic(4);
  }

  __device__ void store_results() const {
    statistic(0) = row_max, statistic(1) = row_sum;
    statistic(3) = moment, statistic(4) = weight_sum;
    if (IS_PART) return;
    const float log_sum = logf(row_sum);
    const float logprob = args.scale.shifted(target_logit, row_max) - log_sum;
    if constexpr (IS_LOSS) {
      const float weight = target_weight();
      float loss = -args.target_share * weight * logprob;
      if (SMOOTHS) loss += args.class_share * (weight_sum * log_sum - moment);
      if (args.z_loss != 0) loss += args.z_loss * lse() * lse();
      if (tensors.terms) tensors.terms[index] = is_counted ? float2{loss, weight} : float2{};
      if (!tensors.terms) tensors.loss[index] = is_counted ? loss : 0;
    } else {
      tensors.logprob[index] = is_counted ? logprob : 0;
      tensors.entropy[index] = is_counted ? log_sum - moment / row_sum : 0;
      tensors.lse[index] = is_counted ? lse() : 0;
    }
  }

  __device__ Coefficients coefficients() const {
    const float scale = args.scale.fp32;
    Coefficients c;
    if constexpr (IS_PART) {
      const auto of = [&](int statistic) { return tensors.grad[at.offset(GRAD, statistic)]; };
      c = Coefficients::of_statistics(of, scale);
    } else if constexpr (IS_LOSS) {
      float grad = grad_loss * scale;
      if (tensors.total_weight) grad /= *tensors.total_weight;
      const float own = args.target_share * target_weight();
      float of_lse = SMOOTHS ? own + args.class_share * weight_sum : own;
      if (args.z_loss != 0) of_lse += 2 * args.z_loss * lse();
      c.of_exp = grad * of_lse / row_sum;
      c.of_weight = -grad * args.class_share, c.of_target = -grad * own;
    } else {
      const auto of = [&](const float* grad, int t) { return grad ? grad[at.offsets[t]] : 0; };
      const float factor = scale / row_sum, of_logprob = of(tensors.grad, GRAD);
      const float of_entropy = of(tensors.grad_entropy, GRAD_ENTROPY);
      c.of_exp =
          (of(tensors.grad_lse, GRAD_LSE) - of_logprob + of_entropy * moment / row_sum) * factor;
      c.of_moment = -of_entropy * factor, c.of_target = of_logprob * scale;
    }
    return c;
  }

  __device__ float& statistic(int i) const { return tensors.statistics[at.offset(STATISTICS, i)]; }
  __device__ float lse() const { return row_max * args.scale.fp32 + logf(row_sum); }

  __device__ float target_weight() const {
    return has_target ? class_weight(target_column, tensors, args) : 1;
  }
};
