// The backward's key pass: dK and dV, and the last sum of the bias gradient.
//
// A block walks down a strip of keys. Shared memory holds the queries that see them, with their
// output gradients and what the query pass saved. Windows shift inward at a border, so more queries
// see the keys there, and the loops' lengths vary. A GQA group's query heads come in turn.
//
// Without SAVED_SCORES a warp reads each query and gradient of its box twice, once for each kind of
// product, so shared memory bounds it at a smaller window than the other kernels.
#include "panel.cuh"
#include "saved_scores.cuh"

struct KeyGradient {
  OwnTile k, v;
  u32 slots[2];  // of this lane's two keys, among a query's saved scores
  Accumulator dk, dv;

  // `use(n, i, saved)` gets what was saved of the query of each score.
  template <int N>
  __device__ static void each_score(const Panel& panel, const Strip& strip, auto use) {
    u32 offset = panel.iterator.direct;
    const int to_saved = panel.iterator.to_spare - strip.d_split * SPLIT_BYTES;
#pragma unroll
    for (int n = 0; n < N; ++n, offset = panel.iterator.after(offset, 1)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        use(n, i, shared_memory + (offset + to_saved) + i % 2 * 4 * RECORD_BYTES);
      }
    }
  }

  // S^T = K Q^T and dP^T = V dO^T; then dS = P (dP - delta), dV += P^T dO and dK += dS^T Q.
  template <int N>
  __device__ void add(Panel& panel, SplitD& split_d, const Strip& strip) {
    float scores[N][4], dscores[N][4];
    if constexpr (SAVED_SCORES) {
      each_score<N>(panel, strip, [&](int n, int i, const char* saved) {
        Slot slot = {};
        if (panel.visible[i] >> n & 1) slot = *reinterpret_cast<const Slot*>(saved + slots[i / 2]);
        scores[n][i] = slot[0], dscores[n][i] = slot[1];
      });
    } else {
      mma_nt<FIRST>(scores, k, panel.iterator);
      mma_nt<SECOND>(dscores, v, panel.iterator);
      split_d.add(scores, dscores);
      panel.make_logits(scores, strip.arguments);
      each_score<N>(panel, strip, [&](int n, int i, const char* saved) {
        const auto [lse, delta] = *reinterpret_cast<const float2*>(saved);
        scores[n][i] = probability(scores[n][i], lse, strip.arguments);
        dscores[n][i] = scores[n][i] * (dscores[n][i] - delta);
      });
    }
    dv.add<SECOND>(scores, panel.iterator);
    // A branch that is always taken. In one basic block, ptxas serializes float32's two products.
    if (!IS_FLOAT || blockIdx.z == 0) dk.add<FIRST>(dscores, panel.iterator);
    panel.advance<N>();
  }

  __device__ void add(const Box& box, SplitD& split_d) {
    const Strip& strip = box.buffer.strip;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = strip.own_row(box.buffer.now, r);
      slots[r] = slot_offset(row, strip.own_column(r));
    }
#pragma unroll 1
    for (int i = 0; i < box.panels(); ++i) {
      Panel panel = box.panel(i);
      int left = box.n_tiles();
#pragma unroll 1
      for (; left >= STEP_TILES; left -= STEP_TILES) {
        add<STEP_TILES>(panel, split_d, strip);
      }
      if constexpr (STEP_TILES > 2) {
#pragma unroll 1
        for (; left > 0; left -= 2) add<2>(panel, split_d, strip);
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
  LoaderUnlessSaved<K_PACKED, 0> keys(buffer, tensors.k, arguments.k);
  LoaderUnlessSaved<V_PACKED, 1> values(buffer, tensors.v, arguments.v);
  if constexpr (!GQA && !SAVED_SCORES) Bias::stage(tensors, arguments, strip.head);
  if (BIASED && arguments.drpb_parts) add_bias_parts(tensors, arguments);
  SplitD split_d(arguments);
  KeyGradient gradient;
  for (;; buffer.advance()) {
    if constexpr (GQA && BIASED && !SAVED_SCORES) {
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
    buffer.fetch_late();
  }
}
