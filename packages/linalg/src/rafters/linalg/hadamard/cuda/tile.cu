// One pass of the transform, on tiles that are read once and written once. Bound by memory.
//
// As in an FFT, a butterfly stage pairs the elements whose indices differ in one bit. A tile goes
// through a few rounds. In each, a thread holds the elements that differ in a few bits, and does
// those stages in registers. The first round reads global memory, and also does some stages across
// lanes. The last writes it. Between rounds the tile passes through shared memory. A cluster shares
// one segment (see passes.py), and its last round reads distributed shared memory.
//
// Every schedule takes the same sums: the tensor cores' stages first, then the other bits in
// ascending order. So a row's result depends neither on its batch nor on whether it is quantised.
#include "rounds.cuh"

// A persistent block loads its next tile while it works on this one. SMs differ in speed, so from
// the third tile on it takes them from `tile_counter`, if the call has one.
template <class R>
__device__ void transform(const Tensors& tensors, const Arguments& arguments) {
  __shared__ u32 next_tile;
  const u64 tiles = (arguments.segments + SEGMENTS - 1) / SEGMENTS;
  const bool is_dynamic = PERSISTENT && tensors.tile_counter;
  Tile tile{tensors, arguments, blockIdx.x / CLUSTER};
  Tile next{tensors, arguments, tile.number + gridDim.x};
  typename R::Input inputs[R::ITERS];

  pdl_wait();
#pragma unroll
  for (int iter = 0; iter < R::ITERS; ++iter) inputs[iter] = R::load(tile, iter);
  if constexpr (TENSOR_BASE) R::prepare(tensors.base, arguments.pre_scale);

  do {
    prefetch_later_tile(PERSISTENT ? next : tile);
    const u32 fetched = is_dynamic && threadIdx.x == 0 ? atom_inc_global(tensors.tile_counter) : 0;

    first_round<R>(inputs, tile, [&](int iter) {
      if (PERSISTENT && next.number < tiles) inputs[iter] = R::load(next, iter);
    });
    if constexpr (ROUND_COUNT > 1) {
      middle_rounds<1>();
      if (is_dynamic && threadIdx.x == 0) next_tile = fetched;
      last_round<conditional_t<OUTPUTS != 0, LastWithBase, Last>>(tile);
    }

    tile.number = next.number;
    next.number = is_dynamic ? u64(next_tile) + 2 * gridDim.x : next.number + gridDim.x;
  } while (PERSISTENT && tile.number < tiles);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    hadamard_tile(const __grid_constant__ Tensors tensors,
                  const __grid_constant__ Arguments arguments) {
  __builtin_assume(threadIdx.x < THREADS);
  transform<conditional_t<TENSOR_BASE, FirstWithBase, FirstRound>>(tensors, arguments);
}
