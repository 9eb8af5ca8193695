// One pass of the transform, on tiles that are read once and written once; bound by memory.
//
// A tile goes through a few rounds. In each, a thread holds the values that differ in some bits of
// the index, and transforms those bits in registers. The first round reads global memory and also
// transforms some bits of the lane. The last writes it. Between rounds, the tile rests in shared
// memory. A cluster shares one segment, and its last round reads the other blocks' parts.
//
// Every schedule takes the same sums: what tensor cores do comes first, then the other bits in
// ascending order. So a row's result depends neither on its batch nor on whether it is quantised.
#include "rounds.cuh"

namespace hadamard {

// A persistent block loads its next tile while it works on this one. SMs differ in speed, so after
// two tiles it draws its next ones from `tickets`, if the call has that counter.
template <class R>
__device__ void transform(const Tensors& tensors, const Arguments& arguments) {
  __shared__ u32 drawn;
  const u64 tiles = (arguments.segments + SEGMENTS - 1) / SEGMENTS;
  const bool draws = PERSISTENT && tensors.tickets;
  Tile tile{tensors, arguments, blockIdx.x / CLUSTER};
  Tile next{tensors, arguments, tile.number + gridDim.x};
  typename R::Input inputs[R::TURNS];

  await_previous_kernel();
#pragma unroll
  for (int turn = 0; turn < R::TURNS; ++turn) inputs[turn] = R::load(tile, turn);
  if constexpr (TENSOR_BASE) R::prepare(tensors.base, arguments.before);

  do {
    prefetch_after(PERSISTENT ? next : tile);
    const u32 ticket = draws && threadIdx.x == 0 ? draw_ticket(tensors.tickets) : 0;

    first_round<R>(inputs, tile, [&](int turn) {
      if (PERSISTENT && next.number < tiles) inputs[turn] = R::load(next, turn);
    });
    if constexpr (ROUND_COUNT > 1) {
      middle_rounds<1>();
      if (draws && threadIdx.x == 0) drawn = ticket;
      last_round<Choice<OUTPUTS != 0, LastWithBase, Last>>(tile);
    }

    tile.number = next.number;
    next.number = draws ? u64(drawn) + 2 * gridDim.x : next.number + gridDim.x;
  } while (PERSISTENT && tile.number < tiles);
}

}  // namespace hadamard

extern "C" __global__ void __launch_bounds__(config::THREADS, config::BLOCKS_PER_SM)
    hadamard_tile(const __grid_constant__ hadamard::Tensors tensors,
                  const __grid_constant__ hadamard::Arguments arguments) {
  using namespace hadamard;
  __builtin_assume(threadIdx.x < THREADS);
  transform<Choice<TENSOR_BASE, FirstWithBase, Opening>>(tensors, arguments);
}
