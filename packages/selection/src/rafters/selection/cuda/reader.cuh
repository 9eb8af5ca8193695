// Streams a row through registers, and appends the scores that pass the cut to its team's
// candidates. Warps take tiles in turn and meet no barrier. In a GROUP, a warp's lanes alternate
// between the rows, so that interleaved rows share their cache lines.
//
// Settings:
//   CLUSTER   blocks that share a row
#pragma once
#include "layout.cuh"
#include "team.cuh"

constexpr int ITEMS = 32;  // scores that a lane holds at once
constexpr int LOADS = ITEMS / PACK;
constexpr int LANES = WARP / GROUP;  // of a warp, on one row
constexpr u32 TILE = LANES * ITEMS;
constexpr u32 TURN = TILE * WARPS * GROUP * CLUSTER;
constexpr bool IN_PAIRS = PACK == 8 && (is_same<Score, f16> || __CUDA_ARCH__ >= 900);

// A lane's items are the bits of a mask. Compared in pairs, the odd ones fill its upper half.
__device__ constexpr int item_of_bit(int bit) { return IN_PAIRS ? bit % 16 * 2 + bit / 16 : bit; }
__device__ constexpr u32 bits_of_items(int count) {
  return IN_PAIRS ? ((1u << count / 2) - 1) * 0x10001u : u32((1ull << count) - 1);
}

// The whole aligned packs of a window.
struct Body {
  const Score* scores;
  u32 begin, length;

  __device__ explicit Body(const Row& row) {
    const u32 window = row.is_taken_whole() ? 0 : row.length();
    const u32 head = min(row.unaligned_head(), window);
    begin = row.begin + head;
    length = (window - head) / PACK * PACK;
    scores = row.score(begin);
  }
};

// The few scores of a window before and after its body, one to a lane of the team's first warp.
struct Edges {
  u32 column, bits = 0;
  bool exists;

  __device__ Edges(const Row& row, const Body& body) {
    column = row.begin + Team::thread();
    if (column >= body.begin) column += body.length;
    exists = PACK > 1 && blockIdx.x % CLUSTER == 0 && column < row.end && !row.is_taken_whole();
    if (exists) bits = load<1>(row.score(column)).words[0];
  }

  // Starts the team's candidates anew.
  __device__ void seed(Team& team, u64 cut) const {
    if (team.thread() >= WARP) return;
    const bool passes = exists && entry_of(key_of_bits(bits), column) <= cut;
    const u32 lanes = __ballot_sync(ALL_LANES, passes);
    if (passes) team.entries()[__popc(lanes << 1 << (31 - lane_index()))] = entry_of(bits, column);
    if (team.thread() == 0) team.count = __popc(lanes);
  }
};

class Reader {
 public:
  __device__ Reader(const Arguments& args, const Body& body)
      : args(args), body(body), team(Team::number(lane_index() % GROUP, args.capacity)) {
    rewind();
  }

  __device__ void rewind() { at = (warp_index() * CLUSTER + blockIdx.x % CLUSTER) * TILE; }

  // Starts the loads of the warp's next tile.
  __device__ void fetch() {
    const u32 first = at + lane_offset();
    const i64 stride = score_stride(args);
    const Score* source = pinned(body.scores + first * stride);
    if (at + TILE <= body.length) {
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
        packs[i] = i < loads ? load<PACK>(source + i * LANES * PACK * stride) : Pack<Score, PACK>{};
      }
    }
  }

  // Goes on from the fetched tile. Returns true if a team ran out of room before the end; the
  // tile that did not fit must then be fetched again.
  __device__ bool run() {
    const u64 cut = team.cut;
    while (any_lane(at < body.length)) {
      const bool fits = append(passing(cut) & present);
      if (fits && at < body.length) at += TURN;
      if (any_lane(!fits)) return true;
      fetch();
    }
    return false;
  }

 private:
  const Arguments& args;
  const Body body;
  Team& team;
  u32 at;  // where its tile begins in the body
  Pack<Score, PACK> packs[LOADS];
  u32 present;

  // The stream leaves L2 first, so that the sampled lines are still there when it comes to them.
  template <int N>
  __device__ static Pack<Score, N> load_pack(const Score* source) {
    if constexpr (N == 1) {
      return load<1>(source);
    } else {
      return load_evicting_first(source);
    }
  }

  __device__ static bool any_lane(bool x) { return GROUP == 1 ? x : __any_sync(ALL_LANES, x); }
  __device__ static u32 lane_offset() { return lane_index() / GROUP * PACK; }

  // Scores that tie with the cut pass in the tiles that begin at or before its column. So what
  // passes in a row is always some number of its best entries, and it includes all up to the cut.
  __device__ u32 passing(u64 cut) const {
    const u32 keys = key_of(cut) + (body.begin + at <= column_of(cut));  // that pass, from 0
    const u32 level = LARGEST ? TOP - min(keys, TOP) : max(keys, 1u) - 1;
    const u32 up_to = level == TOP ? ~0u : at_most(bits_of_level(level));
    return LARGEST ? ~up_to : up_to;
  }

  __device__ u32 at_most(u32 bits) const {
    u32 mask = 0;
    if constexpr (IN_PAIRS) {
      const u32 pair = bits * 0x10001u;
#pragma unroll
      for (int i = 0; i < ITEMS / 2; ++i) {
        u32 halves;
        const u32 word = packs[i / 4].words[i % 4];
        if constexpr (is_same<Score, f16>) {
          asm("set.le.u32.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(word), "r"(pair));
        } else {
          asm("set.le.u32.bf16x2 %0, %1, %2;" : "=r"(halves) : "r"(word), "r"(pair));
        }
        mask |= halves & 0x10001u << i;
      }
    } else {
      const float bound = Pack<Score, 1>{bits}[0];
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        asm("{ .reg .pred p; setp.le.f32 p, %1, %2; @p or.b32 %0, %0, %3; }"
            : "+r"(mask)
            : "f"(packs[i / PACK][i % PACK]), "f"(bound), "r"(1u << i));
      }
    }
    return mask;
  }

  // All of a row's items in `mask`, or none if there is no room for them.
  __device__ bool append(u32 mask) {
    if (!__any_sync(ALL_LANES, mask)) return true;
    const u32 own = __popc(mask), through = warp_prefix_sum<GROUP>(own);
    const int last_lane = WARP - GROUP + lane_index() % GROUP;
    u32 base = 0;
    if (lane_index() == last_lane && through) {
      base = add_shared(&team.count, through);
      if (base <= args.capacity && base + through > args.capacity) team.held = base;
    }
    const u32 total = __shfl_sync(ALL_LANES, through, last_lane);
    base = __shfl_sync(ALL_LANES, base, last_lane);
    if (base + total > args.capacity) return false;

    // Where all pass, runs of ITEMS slots would put every lane on one bank.
    const bool is_dense = total == TILE;
    const u32 step = 8 * (is_dense ? LANES : 1);
    const u32 before = is_dense ? lane_index() / GROUP : through - own;
    u32 slot = shared_address(team.entries() + base + before);
    // Registers cannot be indexed, so the scores take a step for each item, wanted or not.
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int item = item_of_bit(bit);
      if (mask >> bit & 1) {
        store_shared(slot + 4, packs[item / PACK].element(item % PACK).words[0]);
        slot += step;
      }
    }
    const u32 first = body.begin + at + lane_offset();
    while (mask) {
      const u32 bit = highest_bit(mask), item = item_of_bit(bit);
      mask ^= 1u << bit;
      slot -= step;
      store_shared(slot, first + item + item / PACK * (LANES - 1) * PACK);
    }
    return true;
  }
};
