// The first, the middle and the last rounds of a tile.
#pragma once
#include "base.cuh"
#include "finish.cuh"

namespace hadamard {

template <int I>
using RoundAt = Round<u32(ROUNDS[I])>;
using First = RoundAt<0>;
using Last = RoundAt<ROUND_COUNT - 1>;
using FirstWithBase = TensorBase<First::REGISTERS>;
using LastWithBase = PlainBase<Last::REGISTERS>;

// The bits of the index that are transformed, or skipped, before round I.
template <int I>
constexpr u32 DONE = DONE<I - 1> | RoundAt<I - 1>::REGISTERS;
template <>
constexpr u32 DONE<0> = ((1 << SKIPPED) - 1) | spread<~First::REGISTERS>((1 << LANE_STAGES) - 1);

// A first round without the base.
struct Opening : First {
  using Input = Packed<Source, SLOTS>;

  __device__ static Input load(const Tile& tile, int turn) {
    return load_slots<First>({tile, origin(turn)});
  }

  __device__ static void sign(Input& input, const Tile& tile, int turn) {
    apply_signs<First>(input, {tile, origin(turn)});
  }

  // `on_consumed` is called once the input's registers are free.
  template <class Callback>
  __device__ static void run(float (&values)[SLOTS], const Input& input, float factor,
                             Callback on_consumed) {
    constexpr bool USES_TENSOR_CORES = sizeof(Source) == 2 && SLOTS >= 8 && LANE_STAGES >= 2;
    if constexpr (USES_TENSOR_CORES) {
      tensor_butterflies(values, input, factor);
    } else {
#pragma unroll
      for (int i = 0; i < SLOTS; ++i) values[i] = input[i] * factor;
    }
    on_consumed();
    constexpr u32 ON_TENSOR_CORES = USES_TENSOR_CORES ? spread<REGISTERS>(0b101) : 0;
    constexpr u32 STAGES = ~(DONE<0> | ON_TENSOR_CORES);
    constexpr int FIRST_SHUFFLE = USES_TENSOR_CORES ? 2 : 0;
    constexpr u32 BELOW_LANES = spread<~REGISTERS>(1 << FIRST_SHUFFLE) - 1;
    butterflies<First, STAGES & BELOW_LANES>(values);
    lane_butterflies<FIRST_SHUFFLE, LANE_STAGES>(values);
    butterflies<First, STAGES & ~BELOW_LANES>(values);
  }
};

// `reload(turn)` is called once that turn's input has been used.
template <class R, class Callback>
__device__ void first_round(typename R::Input (&inputs)[R::TURNS], const Tile& tile,
                            Callback reload) {
  if constexpr (SIGNS_FIRST) {
#pragma unroll
    for (int turn = 0; turn < R::TURNS; ++turn) R::sign(inputs[turn], tile, turn);
  }
  Finish<First, R::TURNS> finish(tile);
  if constexpr (ROUND_COUNT == 1 && finish.WAITS) finish.clear_peaks();
  if constexpr (TENSOR_BASE || (ROUND_COUNT == 1 && finish.WAITS)) __syncthreads();
#pragma unroll
  for (int turn = 0; turn < R::TURNS; ++turn) {
    if constexpr (TENSOR_BASE) {
      if (R::warp_has_task(turn)) R::run(inputs[turn], turn);
      reload(turn);
    } else {
      float values[R::SLOTS];
      R::run(values, inputs[turn], tile.arguments.before, [&] { reload(turn); });
      if constexpr (ROUND_COUNT == 1) {
        finish.take(turn, values, R::origin(turn), R::has_task(turn));
      } else {
        if (PERSISTENT && turn == 0) __syncthreads();  // the tile before has been read
        if (R::has_task(turn)) SharedSlots(R::origin(turn)).template store<R>(values);
      }
    }
  }
  if constexpr (ROUND_COUNT == 1) finish.close();
}

template <int I>
__device__ void middle_rounds() {
  if constexpr (I < ROUND_COUNT - 1) {
    using R = RoundAt<I>;
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < R::TURNS; ++turn) {
      if (R::has_task(turn)) {
        const SharedSlots slots(R::origin(turn));
        float values[R::SLOTS];
        slots.load<R>(values);
        butterflies<R, ~DONE<I>>(values);
        slots.store<R>(values);
      }
    }
    middle_rounds<I + 1>();
  }
}

template <class R>
__device__ void last_round(const Tile& tile) {
  constexpr int PIECES = OUTPUTS ? OUTPUTS : 1;
  Finish<Last, R::TURNS * PIECES> finish(tile);
  finish.clear_peaks();
  if constexpr (CLUSTER > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
#pragma unroll
  for (int turn = 0; turn < R::TURNS; ++turn) {
    if (!R::warp_has_task(turn)) break;
    float values[PIECES][R::SLOTS];
    if constexpr (OUTPUTS) {
      R::run(values, tile.tensors.base, turn);
    } else {
      SharedSlots(R::origin(turn)).template load<R>(values[0]);
      butterflies<R, ~DONE<ROUND_COUNT - 1>>(values[0]);
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      finish.take(turn * PIECES + i, values[i], R::origin(turn) + (i << BITS), R::has_task(turn));
    }
  }
  finish.close();
  if constexpr (CLUSTER > 1) {  // no block may leave while another reads its part
    cluster_arrive();
    cluster_wait();
  }
}

}  // namespace hadamard
