// The second half of the backward: dk and dv, and the last sum of the bias gradient.
//
// A block walks down a strip of keys, with the queries that see them in shared memory, beside their
// gradients and statistics. Windows shift inward at a border, so more queries see the keys there,
// and the loops' lengths vary. A key head's query heads come one after another.
//
// A warp reads each query and gradient of its box twice, once for each kind of product, so shared
// memory bounds it at a smaller window than the others.
#include "bias_gradient.cuh"

struct KeyGradient {
  Own k, v;
  Sums dk, dv;

  template <int N>
  __device__ void add(Panel& panel, Partner& partner, const Strip& strip) {
    float scores[N][4], slopes[N][4];
    dot<FIRST>(scores, k, panel.cursor);
    dot<SECOND>(slopes, v, panel.cursor);
    partner.add(scores, slopes);
    panel.make_logits(scores, strip.arguments);
    u32 offset = panel.cursor.direct;
    const int to_statistics =
        (in_quad() - interleaved(quad())) * RECORD_BYTES - strip.first_chunk() * 16 + SPARE;
#pragma unroll
    for (int n = 0; n < N; ++n, offset = panel.cursor.after(offset, 1)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* side = shared_memory + (offset + to_statistics) + i % 2 * 4 * RECORD_BYTES;
        const auto [lse, delta] = *reinterpret_cast<const float2*>(side);
        scores[n][i] = weight(scores[n][i], lse, strip.arguments);
        slopes[n][i] = scores[n][i] * (slopes[n][i] - delta);
      }
    }
    dv.add<SECOND>(scores, panel.cursor);
    // A branch that is always taken. In one run of both products, ptxas serializes float32's.
    if (!IS_FLOAT || blockIdx.z == 0) dk.add<FIRST>(slopes, panel.cursor);
    panel.advance<N>();
  }

  __device__ void add(const Box& box, Partner& partner) {
    using config::BATCH;
#pragma unroll 1
    for (int i = 0; i < box.panels(); ++i) {
      Panel panel = box.panel(i);
      int left = box.octets();
#pragma unroll 1
      for (; left >= BATCH; left -= BATCH) add<BATCH>(panel, partner, box.ring.strip);
      if constexpr (BATCH > 2) {
#pragma unroll 1
        for (; left > 0; left -= 2) add<2>(panel, partner, box.ring.strip);
      }
    }
  }
};

extern "C" __global__ void __maxnreg__(config::REGISTERS)
    attention_key_gradient(const __grid_constant__ Tensors tensors,
                           const __grid_constant__ Arguments arguments) {
  using config::GROUPED;
  const Strip strip(arguments);
  await_previous_kernel();
  release_next_kernel();
  Ring ring(strip, tensors);
  Feed<config::K_PACKED, 0> keys(ring, tensors.k, arguments.k);
  Feed<config::V_PACKED, 1> values(ring, tensors.v, arguments.v);
  if constexpr (!GROUPED) Bias::stage(tensors, arguments, strip.head);
  if (config::BIASED && arguments.drpb_parts) add_bias_parts(tensors, arguments);
  Partner partner(arguments, strip.slice);
  KeyGradient gradient;
  for (;; ring.advance()) {
    if constexpr (GROUPED && config::BIASED) {
      __syncthreads();
      Bias::stage(tensors, arguments, strip.staged_head(ring.now));
    }
    ring.enter();
    gradient.k = keys.take().rearranged(), gradient.v = values.take().rearranged();
    keys.request(), values.request();
    if (strip.is_busy(ring.now)) {
      if (!GROUPED || ring.now.member == 0) gradient.dk = gradient.dv = Sums();
      gradient.add(Box(ring), partner);
      keys.refill(), values.refill();
      if (!GROUPED || ring.next.member == 0) {
        const float scale = arguments.scale;
        strip.write(gradient.dk, {scale, scale}, tensors.dk, arguments.dk, ring.now);
        strip.write(gradient.dv, {1, 1}, tensors.dv, arguments.dv, ring.now);
      }
    } else {
      keys.refill(), values.refill();
    }
    if (!ring.has_next()) break;
  }
}
