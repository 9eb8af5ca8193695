// Exact top-k in one read of the row. A sample gives a threshold that a little more than k scores
// pass. Those candidates go to shared memory, where the best k are selected. A row belongs to a
// block, or to a cluster whose first block selects. Bound by memory.
//
// The result never depends on the sample. If the candidates overflow `capacity`, only the best k
// stay and the threshold tightens. If fewer than k pass, the row is read again with a looser one.
#include "merge.cuh"
#include "sampled_threshold.cuh"
#include "sort.cuh"

// Filters this block's part of its rows. Returns how many candidates the row then has here.
__device__ u32 find_candidates(Select& select, const Row& row, Filter& filter, int attempt) {
  const Arguments& args = row.args;
  const Body body(row);
  const Edges edges(row, body);

  // Sample. If latency is the bound, the first tile's loads overlap that.
  if constexpr (ONE_WAVE) filter.load_tile();
  const u64 sampled = sampled_threshold(select, args, body, attempt);
  if constexpr (!ONE_WAVE) filter.load_tile();
  select.sync();
  edges.seed(select, sampled);
  if (select.thread() == 0) select.threshold = sampled;

  while (true) {
    __syncthreads();
    // One barrier is enough, but racecheck reports a race across it if groups took different paths.
    if constexpr (GROUPS > 1) __syncthreads();
    // Stream to the row's end, or until some row's candidates overflow.
    if (!__syncthreads_or(filter.run())) return select.reserved;
    // Make room: keep the best k, whose last is the new threshold.
    if (select.reserved > args.capacity) {
      const u64 threshold = keep_best(select, select.stored, args.k, args.width - 1);
      if (select.thread() == 0) select.threshold = threshold, select.reserved = args.k;
    }
    filter.load_tile();
  }
}

__device__ void write_best(Select& select, const Row& row, u32 count) {
  const u32 k = row.args.k, last_column = row.args.width - 1;
  if constexpr (ORDER == ANY_ORDER) {
    const auto write_column = [&](u32 slot, u32 column) { row.write(slot, column); };
    if (select_by_linear_bins(select, count, k, write_column)) return;
  }
  const u64 threshold = find_kth_entry(select, count, k, last_column);
  const auto write = [&](u32 slot, u64 entry) { row.write(slot, column_of(entry), key_of(entry)); };
  if constexpr (ORDER == ANY_ORDER) {
    select.compact<false>(count, UpTo{threshold}, write);
  } else {
    const auto sortable = [](u64 entry) {  // its own inverse
      return ORDER == BY_COLUMN ? make_entry(column_of(entry), key_of(entry)) : entry;
    };
    KeyRange own = KeyRange::none();
    select.compact<true>(count, UpTo{threshold}, [&](u32 slot, u64 entry) {
      select.entries()[slot] = sortable(entry);
      own.add(key_of(sortable(entry)));
    });
    sort_entries(select, k, own, ORDER == BY_COLUMN ? Keys::MAX : last_column,
                 [&](u32 slot, u64 entry) { write(slot, sortable(entry)); });
  }
}

__device__ inline void select_in_cluster(Select& select, const Row& row, Filter& filter) {
  __shared__ ClusterMerge merge;
  const Arguments& args = row.args;
  merge.init();
  u32 cluster_count;
  for (int attempt = 0;; ++attempt) {
    const u32 own = find_candidates(select, row, filter, attempt);
    cluster_count = merge.count_all(own, attempt);
    if (cluster_count >= args.k) break;
    cluster_arrive();
    filter.rewind();
  }
  const u32 count = merge.gather(select, cluster_count, args.k, args.capacity, args.width - 1);
  if (merge.block() == 0) write_best(select, row, count);
}

__device__ void select_in_block(Select& select, const Row& row, Filter& filter) {
  for (int attempt = 0;; ++attempt) {
    const u32 count = find_candidates(select, row, filter, attempt);
    const bool is_short = count < row.args.k && !row.selects_all() && row.exists();
    if (!__syncthreads_or(is_short)) {
      if (count >= row.args.k) write_best(select, row, count);
      return;
    }
    filter.rewind();
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    topk_stream(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  Select& select = Select::of_group(Select::group(), args.capacity);
  select.histogram[select.thread()] = {};
  pdl_wait();

  const u32 first_row = blockIdx.x / CLUSTER * GROUPS;
  const Row row(tensors, args, first_row + select.group());
  if (row.selects_all()) {
    row.write_all(blockIdx.x % CLUSTER * THREADS + select.thread(), CLUSTER * THREADS);
    if constexpr (GROUPS == 1) return;
  }
  const u32 lanes_row = first_row + lane_index() % GROUPS;
  Filter filter(args, Body(GROUPS == 1 ? row : Row(tensors, args, lanes_row)));
  if constexpr (CLUSTER > 1) return select_in_cluster(select, row, filter);
  select_in_block(select, row, filter);
}
