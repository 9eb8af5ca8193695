// Exact top-k of short rows, a warp to each. Every lane sorts its ITEMS scores into a list in
// shared memory, and then the warp pops the best head of those lists, k times. The time does not
// depend on the scores. Bound by integer instructions.

#include "arguments.cuh"

constexpr int THREADS = WARPS * WARP;

// A lane's entries, best first, and NO_ENTRY behind them. Columns count from the window's start.
class List {
 public:
  __device__ explicit List(const Row& row) {
    __shared__ u64 lists[WARPS][ITEMS + 1][WARP];
    next = shared_address(&lists[warp_index()][0][lane_index()]);

    const Score* source = keep_in_register(row.score(row.begin + lane_index()));
    u32 keys[ITEMS], addresses[ITEMS];
    const auto has = [&](int i) { return i * WARP + lane_index() < row.length(); };
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      keys[i] = has(i) ? ld_global<1>(source + i * WARP * score_stride(row.args)).words[0] : 0;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      keys[i] = has(i) ? Keys::from_bits(keys[i]) : NO_KEY;
      addresses[i] = next + i * STEP;
    }
    // Rank by comparing all pairs: each pair that is out of order moves both addresses by one slot.
    // That is cheaper than a sorting network, which moves the entries.
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
#pragma unroll
      for (int j = i + 1; j < ITEMS; ++j) {
        asm("{ .reg .pred p; setp.gt.u32 p, %2, %3; @p add.u32 %0, %0, %4; @p sub.u32 %1, %1, %4; }"
            : "+r"(addresses[i]), "+r"(addresses[j])
            : "r"(keys[i]), "r"(keys[j]), "n"(STEP));
      }
      st_shared(addresses[i], make_entry(keys[i], i * WARP + lane_index()));
    }
    st_shared(next + ITEMS * STEP, NO_ENTRY);
    head = ld_shared(next);
  }

  // Removes the warp's best entry, and returns its column.
  __device__ u32 pop() {
    const u32 key = __reduce_min_sync(FULL_MASK, key_of(head));
    const u32 column = __reduce_min_sync(FULL_MASK, key_of(head) == key ? column_of(head) : ~0u);
    if (column_of(head) == column) head = ld_shared(next += STEP);
    return column;
  }

 private:
  static constexpr u32 STEP = WARP * sizeof(u64);
  u32 next;
  u64 head;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    topk_warp(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  pdl_wait();
  const Row row(tensors, args, blockIdx.x * WARPS + warp_index());
  const u32 lane = lane_index();
  if (!row.exists()) return;
  if (row.selects_all()) return row.write_all(lane, WARP);

  List list(row);
  if constexpr (ORDER == BY_COLUMN) {
    u32 won = 0;  // lane i has a bit for each of columns 32 i to 32 i + 31
    for (u32 i = 0; i < args.k; ++i) {
      const u32 column = list.pop();
      if (column / WARP == lane) won |= 1u << column % WARP;
    }
    for (u32 slot = warp_inclusive_sum(__popc(won)); won; won ^= 1u << bfind(won)) {
      row.write(--slot, row.begin + lane * WARP + bfind(won));
    }
  } else {
#pragma unroll 1
    for (u32 first = 0; first < args.k; first += WARP) {
      const u32 count = min(args.k - first, u32(WARP));
      u32 own = 0;
#pragma unroll 4
      for (u32 i = 0; i < count; ++i) {
        const u32 column = list.pop();
        if (i == lane) own = column;
      }
      if (lane < count) row.write(first + lane, row.begin + own);
    }
  }
}
