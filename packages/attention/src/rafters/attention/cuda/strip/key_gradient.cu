// The backward's key pass: dK and dV, and the last sum of the bias gradient.
//
// A block walks down a strip of keys. Shared memory holds the queries that see them, with their
// output gradients and what the query pass saved. Windows shift inward at a border, so more queries
// see the keys there, and the loops' lengths vary. A GQA group's query heads come in turn.
//
// Without SAVED_SCORES a warp reads each query and gradient of its box twice, once for each kind of
// product, so shared memory bounds it at a smaller window than the other kernels.
#include "key_products.cuh"
#include "panel.cuh"
#include "saved_scores.cuh"

struct KeyGradient : KeyProducts {
  int key_rows[2], key_column;  // of this lane's two keys
  int query_row, query_column;  // of its next score

  // Where a query has saved its score `i` of n-tile `n`.
  __device__ u32 slot_of(int n, int i, const Strip& strip) const {
    return slot_offset(key_rows[i / 2] + strip.rows.to_grid(query_row + n),
                       key_column + strip.columns.to_grid(query_column + i % 2 * 4));
  }

  template <int N>
  __device__ void add(Panel& panel, SplitD& split_d, const Strip& strip) {
    float scores[N][4], dscores[N][4];
    if constexpr (SAVED_SCORES) {
      each_score<N>(panel.iterator, strip.d_split, [&](int n, int i, const char* saved) {
        Slot slot = {};
        saved += slot_of(n, i, strip);
        if (panel.visible[i] >> n & 1) slot = *reinterpret_cast<const Slot*>(saved);
        scores[n][i] = slot[0], dscores[n][i] = slot[1];
      });
    } else {
      find_weights(scores, dscores, panel.iterator, split_d, strip.d_split, strip.arguments,
                   [&] { panel.make_logits(scores, strip.arguments); });
    }
    KeyProducts::add(scores, dscores, panel.iterator);
    panel.advance<N>();
    query_row += N;
  }

  __device__ void add(const Box& box, SplitD& split_d) {
    const Strip& strip = box.buffer.strip;
#pragma unroll
    for (int r = 0; r < 2; ++r) key_rows[r] = strip.own_row(box.buffer.now, r);
    key_column = strip.own_column(0);
#pragma unroll 1
    for (int i = 0; i < box.panels(); ++i) {
      Panel panel = box.panel(i);
      query_row = box.rows.first, query_column = box.corner(i).y + quad_lane();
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
  LoaderUnlessSaved<D, K_PACKED, 0> keys(buffer, tensors.k, arguments.k);
  LoaderUnlessSaved<DV, V_PACKED, 1> values(buffer, tensors.v, arguments.v);
  if constexpr (!GQA && !SAVED_SCORES) Bias::stage(tensors, arguments, strip.head);
  if (BIASED && arguments.drpb_parts) add_bias_parts(tensors, arguments);
  SplitD split_d(arguments.split_d_start);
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
      if (!GQA || buffer.now.round == 0) gradient.dk = gradient.dv = Accumulator();
      // A hidden key meets its queries like any other. That touches only its own gradients.
      char is_shown[2];
#pragma unroll
      for (int r = 0; r < 2 * MASKED; ++r)
        is_shown[r] = tensors.mask[strip.own_offset(arguments.mask, buffer.now, r)];
      gradient.add(Box(buffer), split_d);
      keys.refill(), values.refill();
      if (!GQA || buffer.next.round == 0) {
#pragma unroll
        for (int r = 0; r < 2 * MASKED; ++r)
          gradient.dk.zero_unless(r, is_shown[r]), gradient.dv.zero_unless(r, is_shown[r]);
        const float scale = arguments.scale;
        strip.write<D>(gradient.dk, {scale, scale}, tensors.dk, arguments.dk, buffer.now);
        strip.write<DV>(gradient.dv, {1, 1}, tensors.dv, arguments.dv, buffer.now);
      }
    } else {
      keys.refill(), values.refill();
    }
    if (!buffer.has_next()) break;
    buffer.fetch_late();
  }
}
