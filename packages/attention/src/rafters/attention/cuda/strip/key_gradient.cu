// The second half of the backward: dK and dV, and the last sum of the bias gradient.
//
// A block walks down a strip of keys. Shared memory holds the queries that see them, with their
// output gradients and their statistics (lse and delta). Windows shift inward at a border, so more
// queries see the keys there, and the loops' lengths vary. A GQA group's query heads come in turn.
//
// A warp reads each query and gradient of its box twice, once for each kind of product, so shared
// memory bounds it at a smaller window than the other kernels.
#include "bias_gradient.cuh"

struct KeyGradient {
  OwnTile k, v;
  Accumulator dk, dv;

  // S^T = K Q^T and dP^T = V dO^T; then dS = P (dP - delta), dV += P^T dO and dK += dS^T Q.
  template <int N>
  __device__ void add(Panel& panel, SplitD& split_d, const Strip& strip) {
    float scores[N][4], dscores[N][4];
    mma_nt<FIRST>(scores, k, panel.iterator);
    mma_nt<SECOND>(dscores, v, panel.iterator);
    split_d.add(scores, dscores);
    panel.make_logits(scores, strip.arguments);
    u32 offset = panel.iterator.direct;
    const int to_statistics =
        (quad_lane() - interleaved(quad_index())) * RECORD_BYTES - strip.first_chunk() * 16 + SPARE;
#pragma unroll
    for (int n = 0; n < N; ++n, offset = panel.iterator.after(offset, 1)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* stats = shared_memory + (offset + to_statistics) + i % 2 * 4 * RECORD_BYTES;
        const auto [lse, delta] = *reinterpret_cast<const float2*>(stats);
        scores[n][i] = probability(scores[n][i], lse, strip.arguments);
        dscores[n][i] = scores[n][i] * (dscores[n][i] - delta);
      }
    }
    dv.add<SECOND>(scores, panel.iterator);
    // A branch that is always taken. In one basic block, ptxas serializes float32's two products.
    if (!IS_FLOAT || blockIdx.z == 0) dk.add<FIRST>(dscores, panel.iterator);
    panel.advance<N>();
  }

  __device__ void add(const Box& box, SplitD& split_d) {
#pragma unroll 1
    for (int i = 0; i < box.panels(); ++i) {
      Panel panel = box.panel(i);
      int left = box.n_tiles();
#pragma unroll 1
      for (; left >= STEP_TILES; left -= STEP_TILES) {
        add<STEP_TILES>(panel, split_d, box.buffer.strip);
      }
      if constexpr (STEP_TILES > 2) {
#pragma unroll 1
        for (; left > 0; left -= 2) add<2>(panel, split_d, box.buffer.strip);
      }
    }
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_key_gradient(const __grid_constant__ Tensors tensors,
                           const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  pdl_wait();
  pdl_launch_dependents();
  HaloBuffer buffer(strip, tensors);
  OwnTileLoader<K_PACKED, 0> keys(buffer, tensors.k, arguments.k);
  OwnTileLoader<V_PACKED, 1> values(buffer, tensors.v, arguments.v);
  if constexpr (!GQA) Bias::stage(tensors, arguments, strip.head);
  if (BIASED && arguments.drpb_parts) add_bias_parts(tensors, arguments);
  SplitD split_d(arguments, strip.d_split);
  KeyGradient gradient;
  for (;; buffer.advance()) {
    if constexpr (GQA && BIASED) {
      __syncthreads();
      Bias::stage(tensors, arguments, strip.staged_head(buffer.now));
    }
    buffer.enter();
    gradient.k = keys.take().rearranged(), gradient.v = values.take().rearranged();
    keys.prefetch(), values.prefetch();
    if (strip.is_busy(buffer.now)) {
      if (!GQA || buffer.now.gqa_index == 0) gradient.dk = gradient.dv = Accumulator();
      gradient.add(Box(buffer), split_d);
      keys.refill(), values.refill();
      if (!GQA || buffer.next.gqa_index == 0) {
        const float scale = arguments.scale;
        strip.write(gradient.dk, {scale, scale}, tensors.dk, arguments.dk, buffer.now);
        strip.write(gradient.dv, {1, 1}, tensors.dv, arguments.dv, buffer.now);
      }
    } else {
      keys.refill(), values.refill();
    }
    if (!buffer.has_next()) break;
  }
}
