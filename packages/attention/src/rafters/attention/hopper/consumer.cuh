// A warpgroup takes 64 queries of each job through all of its tiles of keys.
#pragma once
#include "shared.cuh"
#include "softmax.cuh"

// At head dim 64 a tile's softmax takes longer than its products.
constexpr bool IS_BOUND_BY_SOFTMAX = D == 64;

// Of the tile of queries, a thread has two halves.
__device__ inline u32 own_row(int half) {
  return (warp_index() - 4) * 16 + lane_index() / 4 + 8 * half;
}

// The warpgroups take turns at the products, which keeps their exponentials apart too.
// At head dim 128, waiting for the tensor cores does that.
struct Turns {
  u32 own = uniform(threadIdx.x / WARPGROUP);  // 1 or 2

  __device__ Turns() {
    if (own == 2) pass();
  }

  __device__ void await() const {
    if (IS_BOUND_BY_SOFTMAX) await_threads<2 * WARPGROUP>(own);
  }

  __device__ void pass() const {
    if (IS_BOUND_BY_SOFTMAX) signal_threads<2 * WARPGROUP>(3 - own);
  }
};

// A bit for each of the thread's scores in a tile.
struct Mask {
  static constexpr int BITS = KEYS / 4, WORDS = sizeof(Bits) / 4;

  u32 seen[2][WORDS];  // ptxas tests seven bits at once only in words that were loaded singly
  bool hides_none;     // of the warp's scores

  __device__ Mask(const Shared& shared, u32 stage) {
    u32 hidden = 0;
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i) {
      const int half = i % 2, word = i / 2;
      const Bits* bits = shared.seen[stage][own_row(half)].lanes + lane_index() % 4;
      seen[half][word] = reinterpret_cast<const u32*>(bits)[word];
      hidden |= ~seen[half][word] & u32(ALL_BITS >> 32 * word);
    }
    hides_none = __all_sync(ALL_LANES, hidden == 0);
  }

  template <int FIRST, int END>
  __device__ void apply(Accumulator<KEYS>& scores) const {
#pragma unroll
    for (int i = 2 * FIRST; i < (END + 7) / 8 * 16; ++i) {  // by bytes, and halves in turn
      const int half = i / 8 % 2, bit = i / 16 * 8 + i % 8;
      if (bit >= END) continue;
      float& score = scores[bit / 2 * 4 + half * 2 + bit % 2];
      score = seen[half][bit / 32] >> bit % 32 & 1 ? score : -infinity();
    }
  }
};

struct Consumer {
  // These bits are applied while the last tile's product runs; the rest, between the exponentials.
  static constexpr int EARLY_BITS = IS_BOUND_BY_SOFTMAX ? Mask::BITS / 16 * 8 : Mask::BITS;

  const Tensors& tensors;
  const Arguments& arguments;
  Shared& shared;
  const Turns turns = {};
  QueryRing::Place query_place = {};
  KeyRing::Place key_place = {};
  u32 queries[D / 16][4];  // if HOLDS_QUERIES
  Accumulator<KEYS> scores;
  Weights weights;
  Accumulator<D> out;

  __device__ void run() {
    for (;; query_place.advance()) {
      shared.query_ring.await(query_place);
      const int steps = uniform(shared.steps[query_place.stage]);
      if (steps == 0) break;
      work(steps, shared.targets[query_place.lap][query_place.stage]);
    }
  }

 private:
  // Each step starts one tile's scores, and the product of the last one's weights and values.
  __device__ void work(int steps, const Target* targets) {
    Softmax softmax = {config::SCALES_LATE ? arguments.scale : 1};
    if (config::HOLDS_QUERIES) read_queries();
    u32 stage = next_stage();
    start_scores(stage);
    end_scores<0, Mask::BITS>(stage, Mask(shared, stage), steps == 1);
    softmax.start(scores, weights);
    stage = next_stage();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const Mask mask(shared, stage);
      turns.await();
      start_scores(stage);
      const u32 values = next_stage();
      start_sums(values, step > 1);
      end_scores<1, EARLY_BITS>(stage, mask, step == steps - 1);
      turns.pass();
      stage = next_stage();
      end_sums(values);
      softmax.add(scores, weights, out, [&] { mask.apply<EARLY_BITS, Mask::BITS>(scores); });
    }
    start_sums(stage, steps > 1);
    const float sums[2] = {warp_sum<4>(softmax.total[0]), warp_sum<4>(softmax.total[1])};
    end_sums(stage);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write(targets[own_row(half)], half, sums[half], softmax.lse(half, sums[half]));
    }
  }

  __device__ u32 next_stage() {
    const u32 stage = key_place.stage;
    shared.key_ring.await(key_place);
    key_place.advance();
    return stage;
  }

  __device__ void read_queries() {
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      const u32 offset = swizzled(own_row(i % 2), i / 2 % 8) + lane_index() % 4 * 4;
      queries[i / 4][i % 4] = *reinterpret_cast<const u32*>(shared.queries[0][i / 16] + offset);
    }
    shared.query_ring.leave(0);
  }

  __device__ void start_scores(u32 stage) {
    const u32 rows = (turns.own - 1) * 64 * BOX_ROW_BYTES;
    const Descriptor<false> q(shared_address(shared.queries[query_place.stage]) + rows);
    const Descriptor<false> k(shared_address(shared.stages[stage]));
    begin_steps();
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const auto keys = k.plus_bytes(i / 4 * KEY_BOX_BYTES).step(i % 4);
      if constexpr (config::HOLDS_QUERIES) {
        multiply_step<T>(scores, queries[i], keys, i > 0);
      } else {
        multiply_step<T>(scores, q.plus_bytes(i / 4 * QUERY_BOX_BYTES).step(i % 4), keys, i > 0);
      }
    }
    commit_steps();
  }

  template <int LATER_PRODUCTS, int BITS>
  __device__ void end_scores(u32 stage, const Mask& mask, bool is_last) {
    await_steps<LATER_PRODUCTS>();
    scores.pin();
    shared.key_ring.leave(stage);
    if (!config::HOLDS_QUERIES && is_last) shared.query_ring.leave(query_place.stage);
    if constexpr (!config::SCALES_LATE) {
#pragma unroll
      for (float& score : scores.values) score = __fmul_rn(score, arguments.scale);
    }
    if (!mask.hides_none) mask.apply<0, BITS>(scores);
    scores.pin();
  }

  __device__ void start_sums(u32 stage, bool adds) {
    const Descriptor<true, KEY_BOX_BYTES> v(shared_address(shared.stages[stage]));
    out.pin();
    begin_steps();
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) multiply_step<T>(out, weights[i], v.step(i), adds || i > 0);
    commit_steps();
  }

  __device__ void end_sums(u32 stage) {
    await_steps<0>();
    out.pin();
    shared.key_ring.leave(stage);
  }

  __device__ void write(Target target, int half, float sum, float lse) {
    const int in_quad = lane_index() % 4;
    const float inverse = sum == 0 ? 0 : reciprocal(sum);
#pragma unroll
    for (int channel = 0; channel < D; channel += 32) {
      Pack<T, 8> chunk;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = channel / 2 + 4 * j + 2 * half;
        chunk.words[j] = Pack<T, 2>::from({out[i] * inverse, out[i + 1] * inverse}).words[0];
      }
      transpose_in_quad(chunk.words);
      store_if(target.out >= 0, tensors.out + target.out + channel + in_quad * 8, chunk);
    }
    store_if((target.out >= 0) & (in_quad == 0), tensors.lse + target.lse,
             Pack<float, 1>::from({lse}));
  }
};
