// The products of a warp that owns 16 keys, with N n-tiles of staged queries at a time.
#pragma once
#include "logits.cuh"
#include "products.cuh"
#include "split_d.cuh"

// `use(n, i, saved)` gets what was saved of the query of each score.
template <int N>
__device__ void each_score(const SmemIterator& iterator, int d_split, auto use) {
  u32 offset = iterator.direct;
  const int to_saved = iterator.to_spare - d_split * SPLIT_BYTES;
#pragma unroll
  for (int n = 0; n < N; ++n, offset = iterator.after(offset, 1)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      use(n, i, shared_memory + (offset + to_saved) + i % 2 * 4 * RECORD_BYTES);
    }
  }
}

struct KeyProducts {
  OwnTile k, v;
  Accumulator dk, dv;

  // S^T = K Q^T and dP^T = V dO^T; then P, and dS = P (dP - delta).
  template <int N>
  __device__ void find_weights(float (&scores)[N][4], float (&dscores)[N][4],
                               const SmemIterator& iterator, SplitD& split_d, int d_split,
                               const Operands& arguments, auto make_logits) const {
    mma_nt<FIRST>(scores, k, iterator);
    mma_nt<SECOND>(dscores, v, iterator);
    split_d.add(scores, dscores);
    make_logits();
    each_score<N>(iterator, d_split, [&](int n, int i, const char* saved) {
      const auto [lse, delta] = *reinterpret_cast<const float2*>(saved);
      scores[n][i] = probability(scores[n][i], lse, arguments);
      dscores[n][i] = scores[n][i] * (dscores[n][i] - delta);
    });
  }

  // dV += P^T dO and dK += dS^T Q.
  template <int N>
  __device__ void add(const float (&p)[N][4], const float (&ds)[N][4],
                      const SmemIterator& iterator) {
    dv.add<SECOND>(p, iterator);
    // A branch that is always taken. In one basic block, ptxas serializes float32's two products.
    if (!IS_FLOAT || blockIdx.z == 0) dk.add<FIRST>(ds, iterator);
  }
};
