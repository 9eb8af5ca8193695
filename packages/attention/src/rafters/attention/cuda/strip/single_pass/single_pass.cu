// The backward in one pass: five products, and each tensor read once.
//
// Each warp has one tile of the block tile. In an iteration it first takes its keys against each
// tile of queries that sees them, which gives dK and dV, and leaves dS in shared memory. After a
// barrier it takes its queries against each tile of their keys, and adds dS K to dQ. So every sum
// has one owner and a fixed order.
//
// A block tile is a whole dilation group if that is small: a dense attention, less the pairs of
// tiles that do not meet. In a larger image it is one row of tiles, and the block WALKS down; dQ of
// the ROW_BAND rows of tiles that see the same keys stays in registers. Neighbouring block tiles
// overlap, and both compute the scores that cross their border.
//
// Device memory bounds it if it is dense and has no bias. Else the warps that take keys do: an SM
// holds too few to hide their latencies.
#include "bias_gradient.cuh"
#include "gradients.cuh"

struct Block {
  const Schedule& schedule;
  const WarpTile& tile;
  const DiagonalSums& diagonals;
  Stages stages;

  // Each warp takes its keys, and after a barrier its queries.
  __device__ void run_in_turns() {
    const u32 ds_start = tile.arguments.ds_start;
    Pairs pairs;
    stages.prefetch(Step(schedule[0]), Step(schedule[0]));
    Bias::stage(stages.tensors, tile.arguments, schedule.head);
    for (int step = 0; step < schedule.count; ++step) {
      const Step& now = schedule[step];
      const bool has_changed = tile.update(pairs, now, schedule[step - 1]);
      const bool is_huge = stages.store_statistics();
      stages.advance();
      KeyGradient dkv(stages, pairs);
      const bool has_huge_lse = barrier_or(is_huge), is_owned = tile.is_owned(now);
      // Loads hold up the warp that issues them, so not all warps do it at once.
      const bool is_late = tile.index / 4 % 2;
      const auto prefetch = [&] {
        const Step next = schedule[step + 1];
        stages.prefetch(next, next);
      };
      if (!is_late) prefetch();
      schedule.refill(step);
      if (BIAS_GRADIENT && has_changed) diagonals.publish(0, pairs, is_owned);
      if (is_any(pairs.queries)) dkv.add_all(ds_start, has_huge_lse);
      if (is_late) prefetch();
      __syncthreads();
      if constexpr (BIAS_GRADIENT) diagonals.add(0, ds_start);
      if (is_owned && is_any(pairs.keys)) {
        // Stores come last, or the loads from shared memory would queue behind them.
        QueryGradient dq = {stages};
        dq.add_all(pairs, stages.keys(), ds_start);
        dkv.write(Step(now), stages.queries(0));
        dq.write(dq.pop(), Step(now), stages.queries(0));
      }
    }
    cp_async_wait<0>();
  }

  // If the block WALKS, one warp of each tile takes only its keys.
  __device__ void run_keys(Range steps) {
    Pairs pairs;
    u32 huge_rows = 0;  // a bit for each of the last steps whose queries have a huge lse
    for (int step = steps.first; step < steps.end; ++step, stages.advance()) {
      tile.update(pairs, schedule[step], schedule[step - 1]);
      const auto is_owned = [&] { return schedule.owns(step) && tile.is_owned(schedule[step]); };
      if constexpr (BIAS_GRADIENT) diagonals.publish(step & 1, pairs, is_owned());
      if (step >= first_needed() && step < steps.end - 1 && is_any(pairs.queries)) {
        KeyGradient dkv(stages, pairs);
        dkv.add_all(ds_buffer(step), huge_rows % (1 << ROW_BAND));
        if (is_owned()) dkv.write(Step(schedule[step]), stages.values());
      }
      huge_rows = 2 * huge_rows + barrier_or(false);
    }
  }

  // The other loads the next step's tensors, and takes the queries of the step before.
  __device__ void run_queries(Range steps) {
    const int behind = tile.arguments.behind[ROWS];
    Pairs pairs;
    QueryGradient dq = {stages};
    for (int step = steps.first; step < steps.end; ++step, stages.advance()) {
      if (step + 2 < steps.end) {
        stages.prefetch(Step(schedule[step + 1]), Step(schedule[step - behind + ROW_BAND]));
      }
      schedule.refill(step);
      tile.update(pairs, schedule[step - 1], schedule[step - 2]);
      if (is_any(pairs.keys)) dq.add_all(pairs, stages.keys(2), ds_buffer(step - 1));
      const Rounded row = dq.pop();
      const int done = step - 1 - behind;
      if (schedule.owns(done) && tile.is_owned(schedule[done])) {
        dq.write(row, schedule[done], stages.values(2));
      }
      if (BIAS_GRADIENT && step > 0) diagonals.add((step - 1) & 1, ds_buffer(step - 1));
      barrier_or(stages.store_statistics());
    }
  }

 private:
  // The first keys that the block's own queries see.
  __device__ int first_needed() const { return tile.arguments.behind[ROWS] + 1 - ROW_BAND; }

  __device__ u32 ds_buffer(int step) const {
    return tile.arguments.ds_start + (step & 1) * tile.arguments.ds_bytes;
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_single_pass(const __grid_constant__ Tensors tensors,
                          const __grid_constant__ Arguments arguments) {
  const Schedule schedule(arguments);
  const WarpTile tile(arguments);
  const DiagonalSums diagonals(tile);
  schedule.start();
  if constexpr (BIAS_GRADIENT) diagonals.clear();
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  Block block = {schedule, tile, diagonals, {tensors, arguments, tile}};
  if constexpr (WALKS) {
    // The first steps only load queries, and the last only completes them.
    const Range steps = {-ROW_BAND, schedule.count + arguments.behind[ROWS] + 1};
    Bias::stage(tensors, arguments, schedule.head);
    warp_uniform(warp_index()) < tile_count() ? block.run_keys(steps) : block.run_queries(steps);
  } else {
    block.run_in_turns();
  }
  if constexpr (BIAS_GRADIENT) diagonals.write_part(tensors);
}
