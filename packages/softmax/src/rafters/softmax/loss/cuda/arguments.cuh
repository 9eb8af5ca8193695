// The parameters of rows.cu. launch.py fills them, and problem.py has the settings.
#pragma once
#include <rafters/rows/slice.cuh>

#include "logit.cuh"

// Those that a call lacks are null.
struct Tensors {
  const T* logits;
  T* out;  // their gradient, which may take their place
  const Index* target;
  float* statistics;
  const float *grad, *grad_entropy, *grad_lse, *total_weight;
  const Weight* weight;
  float *loss, *logprob, *entropy, *lse;
  float2* terms;  // of a reduction: each row's loss and target weight
};

// The tensors that have `strides`. In a forward, OUT repeats LOGITS.
enum { LOGITS, OUT, TARGET, STATISTICS, GRAD, GRAD_ENTROPY, GRAD_LSE, STRIDED };

struct Arguments {
  i64 rows, classes, first_class, ignore_index, weight_stride;
  i64 sizes[AXES];  // of the batch axes
  RowStrides<AXES> strides[STRIDED];
  Scale scale;  // 1 / temperature
  float softcap, inverse_softcap;
  float target_share, class_share;  // under label smoothing e: 1 - e, and e / classes
  float z_loss;
  u32 splits;        // blocks that share a row
  u32 chunk;         // columns that one of them holds at once
  u32 misalignment;  // of OUT, in elements
};
