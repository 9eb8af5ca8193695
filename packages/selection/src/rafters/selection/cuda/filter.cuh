// Streams a row through registers, and appends the scores that pass the threshold to the row's
// candidates. The warps of a row's CLUSTER blocks take tiles in turn and meet no barrier. With
// several GROUPS, a warp's lanes alternate between the rows, so interleaved rows share cache lines.
#pragma once
#include "candidates.cuh"
#include "compare.cuh"

constexpr int ITEMS = 32;  // scores that a lane holds at once
constexpr int LOADS = ITEMS / PACK;
constexpr int LANES = WARP / GROUPS;  // of a warp, on one row
constexpr u32 TILE = LANES * ITEMS;
constexpr u32 TILE_STRIDE = TILE * WARPS * GROUPS * CLUSTER;
constexpr bool IN_PAIRS = COMPARES_PAIRS<PACK>;

// A bit mask says which of a lane's items pass. Where two 16-bit scores are compared in one
// instruction, the odd items fill its upper half.
__device__ constexpr int item_of_bit(int bit) { return IN_PAIRS ? bit % 16 * 2 + bit / 16 : bit; }
__device__ constexpr u32 bits_of_items(int count) {
  return IN_PAIRS ? ((1u << count / 2) - 1) * 0x10001u : u32((1ull << count) - 1);
}

// The whole aligned packs of a window.
struct Body {
  const Score* scores;
  u32 begin, length;

  __device__ explicit Body(const Row& row) {
    const u32 window = row.selects_all() ? 0 : row.length();
    const u32 head = min(row.unaligned_head(), window);
    begin = row.begin + head;
    length = (window - head) / PACK * PACK;
    scores = row.score(begin);
  }
};

// The few scores of a window before and after its body, one to a lane of the group's first warp.
struct Edges {
  u32 column, bits = 0;
  bool exists;

  __device__ Edges(const Row& row, const Body& body) {
    column = row.begin + Select::thread();
    if (column >= body.begin) column += body.length;
    exists = PACK > 1 && blockIdx.x % CLUSTER == 0 && column < row.end && !row.selects_all();
    if (exists) bits = ld_global<1>(row.score(column)).words[0];
  }

  // Resets the candidates to the edge scores that pass.
  __device__ void seed(Select& select, u64 threshold) const {
    if (select.thread() >= WARP) return;
    const bool passes = exists && make_entry(Keys::from_bits(bits), column) <= threshold;
    const u32 lanes = __ballot_sync(FULL_MASK, passes);
    const u32 slot = __popc(lanes << 1 << (31 - lane_index()));
    if (passes) select.entries()[slot] = make_entry(bits, column);
    if (select.thread() == 0) select.reserved = __popc(lanes);
  }
};

class Filter {
 public:
  __device__ Filter(const Arguments& args, const Body& body)
      : args(args), body(body), select(Select::of_group(lane_index() % GROUPS, args.capacity)) {
    rewind();
  }

  __device__ void rewind() { position = (warp_index() * CLUSTER + blockIdx.x % CLUSTER) * TILE; }

  // Starts the loads of the warp's next tile.
  __device__ void load_tile() {
    const u32 first = position + lane_offset();
    const i64 stride = score_stride(args);
    const Score* source = keep_in_register(body.scores + first * stride);
    if (position + TILE <= body.length) {
      present = bits_of_items(ITEMS);
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        packs[i] = load_pack<PACK>(source + i * LANES * PACK * stride);
      }
    } else {
      const u32 loads = (max(body.length, first) - first + LANES * PACK - 1) / (LANES * PACK);
      present = bits_of_items(loads * PACK);
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        packs[i] =
            i < loads ? ld_global<PACK>(source + i * LANES * PACK * stride) : Pack<Score, PACK>{};
      }
    }
  }

  // Filters tile after tile, from the one that is loaded. Returns true if some row's candidates
  // overflowed before the end; the tile that did not fit must then be loaded again.
  __device__ bool run() {
    const u64 threshold = select.threshold;
    while (any_lane(position < body.length)) {
      const bool fits = append(passing(threshold) & present);
      if (fits && position < body.length) position += TILE_STRIDE;
      if (any_lane(!fits)) return true;
      load_tile();
    }
    return false;
  }

 private:
  const Arguments& args;
  const Body body;
  Select& select;
  u32 position;  // where its tile begins in the body
  Pack<Score, PACK> packs[LOADS];
  u32 present;

  // Evict-first loads keep the sampled lines in L2 until the stream reaches them.
  template <int N>
  __device__ static Pack<Score, N> load_pack(const Score* source) {
    if constexpr (N == 1) {
      return ld_global<1>(source);
    } else {
      return ld_global_cs(source);
    }
  }

  __device__ static bool any_lane(bool x) { return GROUPS == 1 ? x : __any_sync(FULL_MASK, x); }
  __device__ static u32 lane_offset() { return lane_index() / GROUPS * PACK; }

  // The mask of items that pass. Ties with the threshold pass in the tiles that begin at or before
  // its column. So what passes in a row is always some number of its best entries, and includes all
  // up to the threshold.
  __device__ u32 passing(u64 threshold) const {
    const bool ties_pass = body.begin + position <= column_of(threshold);
    return keys_below<false>(packs, key_of(threshold) + ties_pass);
  }

  // Appends the warp's items in `mask`. If there is no room for all of a row's, it appends none.
  __device__ bool append(u32 mask) {
    if (!__any_sync(FULL_MASK, mask)) return true;
    const u32 own = __popc(mask), inclusive = warp_inclusive_sum<GROUPS>(own);
    const int last_lane = WARP - GROUPS + lane_index() % GROUPS;
    u32 first_slot = 0;
    if (lane_index() == last_lane && inclusive) {
      first_slot = atom_add_shared(&select.reserved, inclusive);
      if (first_slot <= args.capacity && first_slot + inclusive > args.capacity) {
        select.stored = first_slot;
      }
    }
    const u32 warp_count = __shfl_sync(FULL_MASK, inclusive, last_lane);
    first_slot = __shfl_sync(FULL_MASK, first_slot, last_lane);
    if (first_slot + warp_count > args.capacity) return false;

    // Where all items pass, giving each lane adjacent slots would put every lane on one bank.
    const bool is_dense = warp_count == TILE;
    const u32 step = 8 * (is_dense ? LANES : 1);
    const u32 before = is_dense ? lane_index() / GROUPS : inclusive - own;
    u32 slot = shared_address(select.entries() + first_slot + before);
    // Registers cannot be indexed, so storing the scores takes an instruction for every item.
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int item = item_of_bit(bit);
      if (mask >> bit & 1) {
        st_shared(slot + 4, packs[item / PACK].element(item % PACK).words[0]);
        slot += step;
      }
    }
    const u32 first = body.begin + position + lane_offset();
    while (mask) {
      const u32 bit = bfind(mask), item = item_of_bit(bit);
      mask ^= 1u << bit;
      slot -= step;
      st_shared(slot, first + item + item / PACK * (LANES - 1) * PACK);
    }
    return true;
  }
};
