// Neighborhood attention with a small window: the output and the lse.
//
// A block walks down a strip with the keys and values of its halo in shared memory (ring.cuh). Each
// warp takes 16 queries against its own box of keys, BATCH octets at a time. Up to a window of
// 7 x 7 that is one batch, and a plain softmax; else the softmax is online.
//
// Device memory bounds it up to about that window, and then reads of shared memory: a warp reads
// each key and value of its box for only 16 queries.
#include "panel.cuh"

struct Softmax {
  static constexpr bool IS_ONLINE = Box::PANELS > 1 || Box::OCTETS > config::BATCH;

  const Own& q;
  Partner& partner;
  const Strip& strip;
  float largest[2] = {-FLOAT_MAX, -FLOAT_MAX};
  float total[2] = {};  // of this lane's weights
  Sums out;

  // One instruction can both subtract and multiply, if the logits are small enough for the rounded
  // product to do. The test pays in a long softmax, and float32 has no precision to spare.
  template <int N>
  __device__ void make_weights(float (&scores)[N][4], float to_log2) {
    float shifts[2] = {-largest[0] * to_log2, -largest[1] * to_log2};
    const bool is_large = fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 1024;
    if (!IS_ONLINE || IS_FLOAT || __any_sync(ALL_LANES, is_large)) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) scores[i / 4][i % 4] -= largest[i % 4 / 2];
      shifts[0] = shifts[1] = -0.f;
    }
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      float& score = scores[i / 4][i % 4];
      score = fast_exp2(fmaf(score, to_log2, shifts[i % 4 / 2]));
      total[i % 4 / 2] += score;
    }
  }

  template <int N>
  __device__ void add(Panel& panel) {
    float scores[N][4];
    dot<FIRST>(scores, q, panel.cursor);
    partner.add(scores);
    panel.make_logits(scores, strip.arguments);
    const float to_log2 = late_scale(strip.arguments) * float(LOG2_E);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sides[2] = {largest[half], largest[half]};
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        sides[i % 2] = fmaxf(sides[i % 2], scores[i / 2][2 * half + i % 2]);
      }
      const float most = warp_max<4>(fmaxf(sides[0], sides[1]));
      if constexpr (IS_ONLINE) {
        const float factor = fast_exp2((largest[half] - most) * to_log2);
        total[half] *= factor;
        out.multiply(half, factor);
      }
      largest[half] = most;
    }
    make_weights(scores, to_log2);
    out.add<SECOND>(scores, panel.cursor);
    panel.advance<N>();
  }

  __device__ void add(const Box& box) {
    using config::BATCH;
#pragma unroll 1
    for (int i = 0; i < Box::PANELS; ++i) {
      Panel panel = box.panel(i);
#pragma unroll 1
      for (int n = 0; n < Box::OCTETS / BATCH; ++n) add<BATCH>(panel);
      if constexpr (Box::OCTETS % BATCH > 0) add<Box::OCTETS % BATCH>(panel);
    }
  }

  __device__ void write(const Tensors& tensors, const Visit& visit) {
    const float sums[2] = {warp_sum<4>(total[0]), warp_sum<4>(total[1])};
    const auto inverse = [](float sum) { return sum == 0 ? 0 : reciprocal(sum); };
    const int half = in_quad() % 2;
    const float logit = __fmul_rn(half ? largest[1] : largest[0], late_scale(strip.arguments));
    store_if((strip.first_chunk() < 2) & strip.exists(visit, half),
             element<float>(tensors.lse, strip.own_offset(strip.arguments.lse, visit, half)),
             Pack<float, 1>::from({logit + __logf(half ? sums[1] : sums[0])}));
    strip.write(out, {inverse(sums[0]), inverse(sums[1])}, tensors.out, strip.arguments.out, visit);
  }
};

extern "C" __global__ void __maxnreg__(config::REGISTERS)
    attention_forward(const __grid_constant__ Tensors tensors,
                      const __grid_constant__ Arguments arguments) {
  const Strip strip(arguments);
  await_previous_kernel();
  release_next_kernel();
  Ring ring(strip, tensors);
  Feed<config::Q_PACKED, 0> queries(ring, tensors.q, arguments.q);
  Bias::stage(tensors, arguments, strip.head);
  Partner partner(arguments, strip.slice);
  for (;; ring.advance()) {
    ring.enter();
    const Own q = queries.take().rearranged();
    queries.request();
    if (strip.is_busy(ring.now)) {
      Softmax softmax = {q, partner, strip};
      softmax.add(Box(ring));
      queries.refill();
      softmax.write(tensors, ring.now);
    } else {
      queries.refill();
    }
    if (!ring.has_next()) break;
  }
}
