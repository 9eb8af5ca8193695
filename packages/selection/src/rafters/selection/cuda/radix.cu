// Exact top-k for any width and any k, by a warp, a block or the whole GPU. Each warp takes a
// contiguous segment of the row, so all lists stay in column order, which settles ties.
//
//   1. A sample brackets the k-th key.
//   2. One read lists the scores that may win. Where those are many (`is_dense`), it lists only the
//      bracket's, and counts the better ones.
//   3. Histograms of the lists narrow the bracket to the k-th key.
//   4. A scan gives each warp its first slot, and it writes its winners: from its list, or in a
//      second read if that lacks them.
//   5. For sorted results, a radix sort of the winners follows.
//
// If the bracket misses or a list overflows, a step reads the scores again. Bound by memory for a
// small k, and by instructions for a large one.
//
// Blocks that share a row either exchange histograms (COOPERATIVE), or for a small k each find
// their own top k (PART), among which a second launch selects (MERGE).
#include "all_pairs.cuh"
#include "bracket.cuh"
#include "radix_sort.cuh"
#include "segment.cuh"

enum { WHOLE, PART, MERGE };

// Dynamic shared memory holds each warp's memory, then any lists. The sort's counters replace them.
extern __shared__ uint4 smem[];

// A key such that the k best entries are all those below it, and the first of those that tie at it.
template <class Entries>
__device__ u32 find_threshold(Select& select, RowBlocks& blocks, Entries& entries, KeyRange range,
                              const Arguments& args) {
  while (true) {
    const KeyHistogram histogram(select, range);
    histogram.add_lower(entries.template pass<true>(
        range, args.is_dense, [&](u64 entry) { histogram.add(key_of(entry)); }));
    KeyBin found[1];
    histogram.find(blocks.sum_histograms(select.histogram), {args.k}, found);
    range = found[0].keys;
    if (range.low == range.high || found[0].before + found[0].size == args.k) return range.high;
  }
}

// Calls `take(slot, entry)` for the winners, with slots in column order.
template <class Entries, class Take>
__device__ void take_winners(RowBlocks& blocks, Entries& entries, u32 threshold, u32 k, Take take) {
  Counts own = {};
  const u32 unvisited = entries.template pass<false>({threshold, threshold}, true, [&](u64 entry) {
    own.lower += key_of(entry) < threshold, own.ties += key_of(entry) == threshold;
  });
  own = own.warp_sum(), own.lower += unvisited;
  const CountScan scan = blocks.scan(own);
  const u32 winning_ties = k - scan.all.lower, earlier_ties = min(scan.earlier.ties, winning_ties);
  u32 slot = scan.earlier.lower + earlier_ties, ties_left = winning_ties - earlier_ties;
  if (!own.lower && !min(own.ties, ties_left)) return;

  const u32 earlier_lanes = (1u << lane_index()) - 1;
  const KeyRange winners = {0, threshold - !ties_left};
  entries.template pass<false>(winners, false, [&](u64 entry) {
    const bool is_tie = key_of(entry) == threshold;
    const u32 ties = __ballot_sync(FULL_MASK, is_tie);
    const bool wins = is_tie ? __popc(ties & earlier_lanes) < ties_left : key_of(entry) < threshold;
    const u32 lanes = __ballot_sync(FULL_MASK, wins);
    if (wins) take(slot + __popc(lanes & earlier_lanes), entry);
    slot += __popc(lanes), ties_left -= min(u32(__popc(ties)), ties_left);
  });
}

// Selects among the `entries` from this bracket on, and writes the row's results.
template <class Entries>
__device__ void write_results(const Row& row, Select& select, Entries& entries, KeyRange bracket) {
  const Arguments& args = row.args;
  RowBlocks blocks(row.tensors, args);
  const u32 k = args.k;
  const auto write = [&](u32 slot, u64 entry) { row.write(slot, column_of(entry), key_of(entry)); };
  if constexpr (!COOPERATIVE && SORT <= ALL_PAIRS) {
    if (args.expects_few &&
        select_among_few<SORT != NO_SORT>(select, entries, bracket.high, k, write))
      return;
  }
  const u32 threshold = find_threshold(select, blocks, entries, bracket, args);
  if constexpr (SORT == NO_SORT) {
    take_winners(blocks, entries, threshold, k, write);
  } else {
    u64* const tile = reinterpret_cast<u64*>(smem + args.sort_offset);
    u64* const winners =
        COOPERATIVE || SORT == TILES ? row.tensors.winners + 2ull * k * row.index : tile;
    u32 lowest = NO_KEY;
    take_winners(blocks, entries, threshold, k, [&](u32 slot, u64 entry) {
      winners[slot] = entry, lowest = min(lowest, key_of(entry));
    });
    if constexpr (SORT == ALL_PAIRS) {
      blocks.sync();
      if constexpr (COOPERATIVE) {
        for (u32 i = threadIdx.x; i < k; i += THREADS) tile[i] = winners[i];
        __syncthreads();
      }
      rank_all_pairs(tile, k, blocks.index, blocks.count, write);
    } else {
      const u32 sorters = SORT == ONE_TILE ? 1 : min(blocks.count, (k + THREADS - 1) / THREADS);
      lowest = blocks.lowest_key(select.group_union({lowest, 0}).low, sorters);
      if (blocks.index >= sorters) return;
      RadixSort sort(row, select, *reinterpret_cast<DigitCounters*>(smem), tile,
                     {lowest, threshold});
      SORT == ONE_TILE ? sort.sort_one_tile(winners) : sort.sort_tiles(blocks, winners);
    }
  }
}

// Leaves the top k of a part of a row for the merge, padded with NO_ENTRY.
__device__ inline void write_part(const Row& part, Select& select, Segment& segment,
                                  KeyRange bracket) {
  const u32 k = part.args.k;
  u64* winners = part.tensors.winners + u64(blockIdx.x) * k;
  const auto write = [&](u32 slot, u64 entry) { winners[slot] = entry; };
  // The merge needs only its ties in column order, if it sorts.
  if (part.args.expects_few &&
      select_among_few<ORDER == BY_SCORE>(select, segment, bracket.high, k, write))
    return;
  RowBlocks block(part.tensors, part.args);
  const u32 threshold =
      part.length() <= k ? Keys::MAX : find_threshold(select, block, segment, bracket, part.args);
  take_winners(block, segment, threshold, k, write);
  for (u32 slot = part.length() + threadIdx.x; slot < k; slot += THREADS) winners[slot] = NO_ENTRY;
}

__device__ inline void merge_parts(const Row& row, Select& select) {
  const u32 count = row.args.splits * row.args.k, each = (count + WARPS - 1) / WARPS;
  const u32 first = min(warp_index() * each, count);
  const ListSegment entries = {row.tensors.winners + u64(row.index) * count + first,
                               min(each, count - first)};
  KeyRange keys = KeyRange::none();
  visit_list(entries.list, entries.count, [&](u64 entry) {
    if (entry != NO_ENTRY) keys.add(key_of(entry));
  });
  const KeyRange bracket = row.args.use_maxima ? bracket_by_maxima(select, keys.low, row.args.k)
                                               : select.group_union(keys);
  write_results(row, select, entries, bracket);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    topk_radix(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  __shared__ Select select;
  select.histogram[threadIdx.x] = {};
  if (threadIdx.x == 0) select.few_count = 0;
  __syncthreads();
  const u32 splits = STAGE == PART || COOPERATIVE ? args.splits : 1, split = blockIdx.x % splits;
  pdl_wait();
  if constexpr (STAGE == PART) pdl_launch_dependents();

  Row row(tensors, args, blockIdx.x / splits);
  if (row.selects_all()) {
    if (STAGE != PART) row.write_all(split * THREADS + threadIdx.x, splits * THREADS);
    return;
  }
  if constexpr (STAGE == MERGE) return merge_parts(row, select);
  if constexpr (STAGE == PART) {
    const u32 each = (row.length() + splits * WARP - 1) / (splits * WARP) * WARP;
    row.begin = min(row.begin + split * each, row.end), row.end = min(row.begin + each, row.end);
  }

  Sample sample;
  if (!args.use_maxima) sample.load(row);
  WarpMemory* memory = reinterpret_cast<WarpMemory*>(smem);
  u64* lists = tensors.lists ? tensors.lists + u64(blockIdx.x) * WARPS * args.capacity
                             : reinterpret_cast<u64*>(memory + WARPS);
  Segment segment(row, COOPERATIVE * split * WARPS + warp_index(),
                  (COOPERATIVE ? splits : 1) * WARPS, memory[warp_index()],
                  lists + warp_index() * args.capacity);
  const u32 best = args.use_maxima ? segment.best_loaded() : NO_KEY;
  segment.start();
  const KeyRange bracket = args.use_maxima ? bracket_by_maxima(select, best, args.k)
                                           : sample.bracket(select, args.k, args.sigmas);
  STAGE == PART ? write_part(row, select, segment, bracket)
                : write_results(row, select, segment, bracket);
}
