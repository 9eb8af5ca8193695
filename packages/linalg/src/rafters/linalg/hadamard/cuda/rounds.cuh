// The first, the middle and the last rounds of a tile.
#pragma once
#include "base.cuh"
#include "epilogue.cuh"

template <int I>
using RoundAt = Round<u32(ROUNDS[I])>;
using First = RoundAt<0>;
using Last = RoundAt<ROUND_COUNT - 1>;
using FirstWithBase = TensorBase<First::REGISTERS>;
using LastWithBase = PlainBase<Last::REGISTERS>;

// The mask of index bits that are transformed, or skipped, before round I.
template <int I>
constexpr u32 DONE = DONE<I - 1> | RoundAt<I - 1>::REGISTERS;
template <>
constexpr u32 DONE<0> =
    ((1 << SKIPPED) - 1) | deposit_bits<~First::REGISTERS>((1 << LANE_STAGES) - 1);

// A first round without the base.
struct FirstRound : First {
  using Input = Packed<Source, SLOTS>;

  __device__ static Input load(const Tile& tile, int iter) {
    return load_slots<First>({tile, origin(iter)});
  }

  __device__ static void sign(Input& input, const Tile& tile, int iter) {
    apply_signs<First>(input, {tile, origin(iter)});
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
    constexpr u32 ON_TENSOR_CORES = USES_TENSOR_CORES ? deposit_bits<REGISTERS>(0b101) : 0;
    constexpr u32 STAGES = ~(DONE<0> | ON_TENSOR_CORES);
    constexpr int FIRST_SHUFFLE = USES_TENSOR_CORES ? 2 : 0;
    constexpr u32 BELOW_LANES = deposit_bits<~REGISTERS>(1 << FIRST_SHUFFLE) - 1;
    butterflies<First, STAGES & BELOW_LANES>(values);
    lane_butterflies<FIRST_SHUFFLE, LANE_STAGES>(values);
    butterflies<First, STAGES & ~BELOW_LANES>(values);
  }
};

// `reload(iter)` is called once that iteration's input has been used, and may load the next tile's.
template <class R, class Callback>
__device__ void first_round(typename R::Input (&inputs)[R::ITERS], const Tile& tile,
                            Callback reload) {
  if constexpr (SIGNS_FIRST) {
#pragma unroll
    for (int iter = 0; iter < R::ITERS; ++iter) R::sign(inputs[iter], tile, iter);
  }
  Epilogue<First, R::ITERS> epilogue(tile);
  if constexpr (ROUND_COUNT == 1 && epilogue.AMAX_IN_SMEM) epilogue.clear_amaxes();
  if constexpr (TENSOR_BASE || (ROUND_COUNT == 1 && epilogue.AMAX_IN_SMEM)) __syncthreads();
#pragma unroll
  for (int iter = 0; iter < R::ITERS; ++iter) {
    if constexpr (TENSOR_BASE) {
      if (R::warp_has_task(iter)) R::run(inputs[iter], iter);
      reload(iter);
    } else {
      float values[R::SLOTS];
      R::run(values, inputs[iter], tile.arguments.pre_scale, [&] { reload(iter); });
      if constexpr (ROUND_COUNT == 1) {
        epilogue.take(iter, values, R::origin(iter), R::has_task(iter));
      } else {
        if (PERSISTENT && iter == 0) __syncthreads();  // the tile before has been read
        if (R::has_task(iter)) SharedSlots(R::origin(iter)).template store<R>(values);
      }
    }
  }
  if constexpr (ROUND_COUNT == 1) epilogue.close();
}

template <int I>
__device__ void middle_rounds() {
  if constexpr (I < ROUND_COUNT - 1) {
    using R = RoundAt<I>;
    __syncthreads();
#pragma unroll
    for (int iter = 0; iter < R::ITERS; ++iter) {
      if (R::has_task(iter)) {
        const SharedSlots slots(R::origin(iter));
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
  Epilogue<Last, R::ITERS * PIECES> epilogue(tile);
  epilogue.clear_amaxes();
  if constexpr (CLUSTER > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
#pragma unroll
  for (int iter = 0; iter < R::ITERS; ++iter) {
    if (!R::warp_has_task(iter)) break;
    float values[PIECES][R::SLOTS];
    if constexpr (OUTPUTS) {
      R::run(values, tile.tensors.base, iter);
    } else {
      SharedSlots(R::origin(iter)).template load<R>(values[0]);
      butterflies<R, ~DONE<ROUND_COUNT - 1>>(values[0]);
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      epilogue.take(iter * PIECES + i, values[i], R::origin(iter) + (i << BITS), R::has_task(iter));
    }
  }
  epilogue.close();
  if constexpr (CLUSTER > 1) {  // no block may exit while another reads its shared memory
    cluster_arrive();
    cluster_wait();
  }
}
