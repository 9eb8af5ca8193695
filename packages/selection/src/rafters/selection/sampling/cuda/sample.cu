// Draws a token from each row of logits, or with PROBS writes the distribution. A cluster takes a
// row, under that row's own settings.
//
// One read leaves a summary of the row in shared memory (summary.cuh). The filters (filter.cuh) and
// the draw (draw.cuh) then read again only the groups of 32 columns that it points to.
//
// Every sum is one of integers, or has an order that the columns fix. So a token depends neither on
// the cluster's size nor on the row's alignment. Bound by memory, and for few rows by latency.
#include "draw.cuh"

static_assert(BINS == CHUNK, "a histogram has a bin for each column of a chunk");

__device__ inline void write_probs(const Tensors& tensors, const Row& row, auto chance) {
  constexpr int BATCH = 8;
  float* probs = tensors.probs + u64(blockIdx.x / CLUSTER) * row.width;
  for (u32 first = block_rank() * BATCH * THREADS + threadIdx.x; first < row.width;
       first += CLUSTER * BATCH * THREADS) {
    float logits[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) logits[i] = row[first + i * THREADS];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 column = first + i * THREADS;
      if (column < row.width) probs[column] = chance(logits[i], column);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, CLUSTER > 1 ? 1 : 2)
    sample_tokens(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  __shared__ SharedStorage smem;
  extern __shared__ float4 of_groups[];  // their maxima, then room to list them all
  if constexpr (CLUSTER > 1) cluster_arrive();
  const u32 index = blockIdx.x / CLUSTER;
  const i64 offset = batch_offset(index, args.sizes, args.strides[LOGITS].batch);
  Row row = {keep_in_register(tensors.logits + offset),
             UNIT_STRIDE ? 1 : args.strides[LOGITS].column, args.width};
  const Summary summary = {smem.partials, reinterpret_cast<float*>(of_groups)};
  pdl_wait();

  Chunk chunk;
  chunk.load(row, Summary::first_chunk());
  if (warp_index() == WARPS - 1) smem.settings.load(tensors, args, index);
  __syncthreads();
  row.exp2_factor = smem.settings.exp2_factor;
  const bool is_filtered = smem.settings.is_filtered(), needs_total = smem.settings.needs_total();
  if constexpr (CLUSTER > 1) cluster_wait();  // every block has started
  summary.read(row, chunk, needs_total, is_filtered);
  if constexpr (CLUSTER > 1) cluster_sync();
  if constexpr (CLUSTER == 1) __syncthreads();
  pdl_launch_dependents();
  if (!is_filtered && !PROBS && block_rank() > 0) return;

  row.row_max = summary.row_max(row);
  if (!isfinite(row.row_max)) {
    const float nan = __int_as_float(0x7fffffff);
    if (PROBS) return write_probs(tensors, row, [&](float, u32) { return nan; });
    if (threadIdx.x == 0) tensors.tokens[index] = -1;
    if (LOGPROB && threadIdx.x == 0) tensors.logprob[index] = nan;
    return;
  }

  Kept kept = {NO_ENTRY};
  if (needs_total) {
    kept.chunk_masses = {summary.chunk_mass(row, 2 * threadIdx.x),
                         summary.chunk_mass(row, 2 * threadIdx.x + 1)};
  }
  u16* hits = reinterpret_cast<u16*>(summary.group_maxima + row.chunks() * WARP);
  Selection selection = {smem, row, summary.group_maxima, hits};
  u64 entry = NO_ENTRY;
  if (!PROBS && smem.settings.has_only_top_p()) {
    entry = draw_by_rejection(selection, kept.chunk_masses);
  }
  if (is_filtered && (LOGPROB || entry == NO_ENTRY)) {
    kept = filter(selection, needs_total ? smem.histogram.total(kept.chunk_masses) : 0);
  }
  if constexpr (PROBS) {
    const float factor = UNIT_MASS / double(kept.total(smem));
    write_probs(tensors, row, [&](float logit, u32 column) {
      return entry_of(logit, column) <= kept.last ? row.share(logit) * factor : 0;
    });
  } else if (block_rank() == 0) {
    if (entry == NO_ENTRY) entry = draw(smem, row, kept);
    const u64 total = LOGPROB ? kept.total(smem) : 0;
    if (threadIdx.x == 0) tensors.tokens[index] = entry & LAST_COLUMN;
    if (LOGPROB && threadIdx.x == 0) {
      const float log2_share = row.log2_share(logit_of(entry), row.row_max);
      tensors.logprob[index] = log2_share * float(1 / LOG2_E) - logf(total / UNIT_MASS);
    }
  }
  selection.end_merge();
}
