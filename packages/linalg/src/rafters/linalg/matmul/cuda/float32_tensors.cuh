// The pointers of the kernels that read float32 operands in place, and use scratch memory.
#pragma once

struct Tensors {
  const float *a, *b, *bias;
  float* out;
  char* scratch;
};
