// Adds up the blocks' parts of the bias gradient. Bound by the latency of its loads.
#include "../bias.cuh"

using Arguments = Operands;

extern "C" __global__ void attention_add_bias_parts(const __grid_constant__ Tensors tensors,
                                                    const __grid_constant__ Arguments arguments) {
  pdl_wait();
  pdl_launch_dependents();
  add_bias_parts(tensors, arguments);
}
