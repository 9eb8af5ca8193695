// How a consumer of wgmma.cu sums the stages of one tile.
//
// Tensor cores truncate: each term to 25 bits below the largest, the running sum among them, and
// then the result. So a running sum is kept short, and added to the total on the CUDA cores. Those
// additions take time from the tensor cores, even from another warp.
//
// `add` starts a stage's steps, and returns once those of the stage before are done. It is called
// ROUND times in a row. `settle` ends a segment of stages, after all of their steps.
#pragma once
#include <rafters/pipeline.cuh>
#include <rafters/wgmma.cuh>

#include "halves.cuh"

namespace matmul {

using A = Descriptor<A_TRANSPOSED>;
using B = Descriptor<B_TRANSPOSED>;
using Sum = Accumulator<COLUMNS>;

constexpr int STEPS = BOX_ROW_BYTES / STEP_BYTES;

struct Segment {
  bool is_first, is_last;
  u32 slots;  // the warp's shared memory, which holds no result until the last segment is over
};

struct PlainSums {
  static constexpr int ROUND = 1;
  Sum total, part;

  __device__ PlainSums() {
    if constexpr (SEGMENT > 0) total = {};
  }

  __device__ void add(A a, B b, bool continues, int) {
    Sum& sum = SEGMENT > 0 ? part : total;
    begin_steps();
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      multiply_step<Element>(sum, a.step(i), b.step(i), continues || i > 0);
    }
    commit_steps();
    await_steps<1>();
  }

  __device__ void settle(Segment) {
    (SEGMENT > 0 ? part : total).pin();
    if constexpr (SEGMENT > 0) {
#pragma unroll
      for (int i = 0; i < Sum::SIZE; ++i) total[i] += part[i];
    }
  }
};

// A stage holds two steps of high halves, then their low ones. The products of high halves go to
// `part`, which joins the total after CARRY_STEPS steps. Those of a high and a low half go to
// `cross`, and are too small for their truncation to matter within a segment.
//
// If COMPENSATED, joining the total loses nothing, and takes three additions. Otherwise it takes
// one, and each segment's total joins a third sum in shared memory.
struct SplitSums {
  static constexpr int LOW = STEPS / 2, GROUP = CARRY_STEPS < LOW ? CARRY_STEPS : LOW;
  static constexpr int ROUND = COMPENSATED ? CARRY_STEPS : CARRY_STEPS / GROUP;
  Sum total = {}, part = {}, cross;

  __device__ void add(A a, B b, bool continues, int in_round) {
#pragma unroll
    for (int first = 0; first < LOW; first += GROUP) {
      const int before = in_round * LOW + first;
      const bool opens = before % CARRY_STEPS == 0, closes = (before + GROUP) % CARRY_STEPS == 0;
      part.pin();
      begin_steps();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        multiply_step<f16>(part, a.step(i), b.step(i), COMPENSATED || !opens || i > first);
      }
      commit_steps();
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        multiply_step<f16>(cross, a.step(i), b.step(LOW + i), continues || i > 0);
        multiply_step<f16>(cross, a.step(LOW + i), b.step(i));
      }
      commit_steps();
      await_steps<1>();
      part.pin();
      if (closes) join(before / CARRY_STEPS % 2 == 1);
    }
  }

  __device__ void settle(Segment segment) {
    cross.pin();
    Sum& sum = COMPENSATED ? part : total;
#pragma unroll
    for (int i = 0; i < Sum::SIZE; ++i) sum[i] = fmaf(cross[i], 1 / LOW_SCALE, sum[i]);
    if constexpr (COMPENSATED) {
      join(false);
    } else {
      shelve(segment);
    }
  }

 private:
  // A compensated total moves to a neighbouring register. Going backwards every other time moves it
  // back, where the compiler would otherwise copy it.
  __device__ void join(bool backwards) {
#pragma unroll
    for (int n = 0; n < Sum::SIZE; ++n) {
      const int i = backwards ? Sum::SIZE - 1 - n : n;
      if constexpr (COMPENSATED) {
        carry(total[i], part[i]);
      } else {
        total[i] += part[i];
      }
    }
  }

  __device__ void shelve(Segment segment) {
    auto* shelf = static_cast<Pack<float, 4>*>(__cvta_shared_to_generic(segment.slots));
    shelf += lane_index();
    if (segment.is_first) {
      if (lane_index() == 0) await_stored_boxes<0>();
      __syncwarp();
    } else {
#pragma unroll
      for (int i = 0; i < Sum::SIZE; i += 4) {
        const auto shelved = shelf[i / 4 * WARP];
#pragma unroll
        for (int j = 0; j < 4; ++j) total[i + j] += shelved[j];
      }
    }
    if (segment.is_last) return;
#pragma unroll
    for (int i = 0; i < Sum::SIZE; i += 4) {
      shelf[i / 4 * WARP] =
          Pack<float, 4>::from({total[i], total[i + 1], total[i + 2], total[i + 3]});
    }
    total = {};
  }
};

using Sums = Choice<SPLIT, SplitSums, PlainSums>;

}  // namespace matmul
