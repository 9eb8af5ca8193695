// Exact top-k in one read of the row. A sample gives a cut that a little more than k scores pass.
// Those go to shared memory, where the best k are selected. If they fill `capacity`, only the best
// k stay and the cut tightens. If fewer than k pass, the row is read again with a looser guess.
// A row belongs to a block, or to a cluster whose first block selects. Bound by memory.
//
// Settings:
//   ONE_WAVE    each block has an SM to itself, so the slowest row's latency is the time
//   REGISTERS   of a thread
#include <rafters/warp.cuh>

#include "guess.cuh"
#include "sort.cuh"
#if __CUDA_ARCH__ >= 900
#include "merge.cuh"
#endif

// Reads this block's share of its rows. Returns how many candidates the team holds.
__device__ u32 find_candidates(Team& team, const Row& row, Reader& reader, int attempt) {
  const Arguments& args = row.args;
  const Body body(row);
  const Edges edges(row, body);
  if constexpr (ONE_WAVE) reader.fetch();
  const u64 guess = guess_cut(team, args, body, attempt);
  if constexpr (!ONE_WAVE) reader.fetch();
  team.sync();
  edges.seed(team, guess);
  if (team.thread() == 0) team.cut = guess;
  while (true) {
    __syncthreads();
    // One is enough, but racecheck reports a race across it where teams took different paths.
    if constexpr (GROUP > 1) __syncthreads();
    if (!__syncthreads_or(reader.run())) return team.count;
    if (team.count > args.capacity) {
      const u64 cut = keep_best(team, team.held, args.k, args.width - 1);
      if (team.thread() == 0) team.cut = cut, team.count = args.k;
    }
    reader.fetch();
  }
}

__device__ void write_best(Team& team, const Row& row, u32 count) {
  const u32 k = row.args.k, last_column = row.args.width - 1;
  if constexpr (ORDER == ANY_ORDER) {
    const auto write_column = [&](u32 slot, u32 column) { row.write(slot, column); };
    if (take_best_quickly(team, count, k, write_column)) return;
  }
  const u64 cut = cut_candidates(team, count, k, last_column);
  const auto write = [&](u32 slot, u64 entry) { row.write(slot, column_of(entry), key_of(entry)); };
  if constexpr (ORDER == ANY_ORDER) {
    collect<false>(team, count, UpTo{cut}, write);
  } else {
    const auto sortable = [](u64 entry) { return ORDER == BY_COLUMN ? swapped(entry) : entry; };
    Span own;
    collect<true>(team, count, UpTo{cut}, [&](u32 slot, u64 entry) {
      team.entries()[slot] = sortable(entry);
      own.add(key_of(sortable(entry)));
    });
    rank_all(team, k, own, ORDER == BY_COLUMN ? TOP : last_column,
             [&](u32 slot, u64 entry) { write(slot, sortable(entry)); });
  }
}

template <class Merger>
__device__ void select_in_cluster(Team& team, const Row& row, Reader& reader) {
  __shared__ Merger merger;
  const Arguments& args = row.args;
  merger.open();
  u32 total;
  for (int attempt = 0;; ++attempt) {
    const u32 own = find_candidates(team, row, reader, attempt);
    total = merger.total(own, attempt);
    if (total >= args.k) break;
    cluster_arrive();
    reader.rewind();
  }
  const u32 count = merger.deliver(team, total, args.k, args.capacity, args.width - 1);
  if (merger.block() == 0) write_best(team, row, count);
}

__device__ void select_in_block(Team& team, const Row& row, Reader& reader) {
  for (int attempt = 0;; ++attempt) {
    const u32 count = find_candidates(team, row, reader, attempt);
    const bool is_short = count < row.args.k && !row.is_taken_whole() && row.exists();
    if (!__syncthreads_or(is_short)) {
      if (count >= row.args.k) write_best(team, row, count);
      return;
    }
    reader.rewind();
  }
}

extern "C" __global__ __maxnreg__(REGISTERS) void topk_stream(const
                                                              __grid_constant__ Tensors tensors,
                                                              const
                                                              __grid_constant__ Arguments args) {
  Team& team = Team::number(Team::index(), args.capacity);
  team.bins[team.thread()] = {};
  await_previous_kernel();

  const u32 first_row = blockIdx.x / CLUSTER * GROUP;
  const Row row(tensors, args, first_row + team.index());
  if (row.is_taken_whole()) {
    row.write_whole(blockIdx.x % CLUSTER * THREADS + team.thread(), CLUSTER * THREADS);
    if constexpr (GROUP == 1) return;
  }
  const u32 lanes_row = first_row + lane_index() % GROUP;
  Reader reader(args, Body(GROUP == 1 ? row : Row(tensors, args, lanes_row)));
#if __CUDA_ARCH__ >= 900
  if constexpr (CLUSTER > 1) return select_in_cluster<Merger>(team, row, reader);
#endif
  select_in_block(team, row, reader);
}
