// Merges the partials that wgmma.cu leaves into each row's statistics. LANES lanes take a row.
#include "layer.cuh"

extern "C" __global__ void loss_merge(Tensors tensors, const __grid_constant__ Arguments args) {
  const u32 row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  pdl_wait();
  const int target = args.target_column(tensors.target, row);
  Partial all;
  for (u32 run = threadIdx.x % LANES; run < args.runs && target != args.IGNORED; run += LANES) {
    all.merge(tensors.partials[u64(run) * args.rows + row], args.scale);
  }
  all.warp_reduce(args.scale);
  if (row >= args.rows || threadIdx.x % LANES) return;
  float* statistics = tensors.statistics + u64(row) * STATISTICS;
  statistics[0] = all.row_max, statistics[1] = all.row_sum;
  if (target < 0) statistics[2] = 0;
  statistics[3] = all.moment * (2 * args.scale.fp32), statistics[4] = all.weight_sum;
}
