// A warp's contiguous part of a row, as a sequence of entries in column order.
//
// A pass wants only the entries in some range of keys. It reads the scores a tile at a time, finds
// those by bit masks, and compacts them, so that all lanes have work whatever their share. It also
// keeps them in a list, which serves later passes if it has room for them and covers their range.
#pragma once
#include "compare.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr u32 VECTOR = 16 / sizeof(Score), LOADS = 4;
constexpr u32 ITEMS = LOADS * VECTOR;  // consecutive scores that a lane tests
constexpr u32 TILE = WARP * ITEMS;

struct WarpMemory {
  Pack<Score, VECTOR> tile[WARP * LOADS];  // swizzled
  u16 positions[TILE];                     // in the tile, of the scores that a pass wants
};

// Calls `visit(entry)` with all lanes, for 32 entries at a time. NO_ENTRY follows the last.
template <class Visit>
__device__ void visit_list(const u64* list, u32 count, Visit visit) {
  constexpr int BATCH = 4;
#pragma unroll 1
  for (u32 first = 0; first < count; first += BATCH * WARP) {
    u64 entries[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 slot = first + i * WARP + lane_index();
      entries[i] = slot < count ? list[slot] : NO_ENTRY;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i == 0 || first + i * WARP < count) visit(entries[i]);
    }
  }
}

class Segment {
 public:
  // Number `index` of `count` equal parts of the row's window. Starts the first tile's loads.
  __device__ Segment(const Row& row, u32 index, u32 count, WarpMemory& memory, u64* list)
      : row(row), memory(memory), list(list) {
    const u32 skipped = STRIDE == 1 ? u64(row.score(row.begin)) / sizeof(Score) % VECTOR : 0;
    const u32 span = skipped + row.length();
    const u32 unit = span >= count * 2 * TILE ? 8 * VECTOR : VECTOR;  // a cache line, or a pack
    const u32 units = (span + unit - 1) / unit, each = units / count, more = units % count;
    const u32 first = (index * each + min(index, more)) * unit;
    origin = row.begin - skipped + first;
    end = min((each + (index < more)) * unit, span - min(first, span));
    begin = min(first ? 0 : skipped, end);
    scores = row.score(row.begin) + (i64(first) - skipped) * score_stride(row.args);

    // Up to two packs lie partly outside the window. Their scores go to the first lanes, one each.
    const u32 body = min((begin + VECTOR - 1) / VECTOR * VECTOR, end);
    edge = begin + lane_index();
    if (edge >= body) edge += (end - body) / VECTOR * VECTOR;
    if (edge < end) edge_score = scores[edge * score_stride(row.args)];
    load(0);
  }

  __device__ u32 length() const { return end - begin; }

  // The key of the best number that this lane has loaded, or NO_KEY. `start` must come later.
  __device__ u32 best_loaded() const {
    constexpr u32 SIGNS = LARGEST ? 0 : Keys::SIGN | Keys::SIGN << (32 - 8 * sizeof(Score));
    Pack<Score, VECTOR> maxima = {~0u, ~0u, ~0u, ~0u};  // NaN
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      Pack<Score, VECTOR> pack = packs[i];
#pragma unroll
      for (u32& word : pack.words) word ^= SIGNS;
      if (is_whole((i * WARP + lane_index()) * VECTOR)) maxima = maxima.max(pack);
    }
    const u32* w = maxima.words;
    const auto pair = Pack<Score, VECTOR / 2>{w[0], w[1]}.max({w[2], w[3]});
    float best = pair[0];
#pragma unroll
    for (int i = 1; i < VECTOR / 2; ++i) best = fmaxf(best, pair[i]);
    return best == best ? Keys::from_bits(Pack<Score, 1>::filled(best).words[0] ^ SIGNS) : NO_KEY;
  }

  // Waits for the first tile, and starts the loads of the second.
  __device__ void start() { stage(0); }

  // Calls `visit` as `visit_list` does, for the entries with keys in `range` and maybe others.
  // Returns how many lower ones it left out. It may also leave out ties at `range.high` that come
  // after k entries, as those cannot win. Unless `is_dense`, it lists all lower entries too.
  template <bool KEEPS_LIST, class Visit>
  __device__ u32 pass(KeyRange range, bool is_dense, Visit visit) {
    if (listed.low <= range.low && range.high <= listed.high) {
      visit_list(list, list_count, visit);
      return unlisted;
    }
    if (!is_dense) range.low = 0;
    if (!is_rewound) load(0), stage(0);
    u32 count = 0, lane_lower = 0;
#pragma unroll 1
    for (u32 first = 0; first < end; first += TILE) {
      if (first) stage(first);
      const u32 found = compact(first, range, count, lane_lower);
#pragma unroll 1
      for (u32 i = lane_index(); i < found + lane_index(); i += WARP) {
        const u64 entry = i < found ? entry_at(first, memory.positions[i]) : NO_ENTRY;
        if (KEEPS_LIST && i < found && count + i < row.args.capacity) list[count + i] = entry;
        visit(entry);
      }
      count += found;
    }
    __syncwarp();
    is_rewound = end <= TILE;
    const u32 lower = __reduce_add_sync(FULL_MASK, lane_lower);
    if (KEEPS_LIST) {
      listed = count <= row.args.capacity ? range : KeyRange::none();
      list_count = count, unlisted = lower;
    }
    return lower;
  }

 private:
  const Row& row;
  WarpMemory& memory;
  // Positions count from a 16-byte boundary, at or before the segment's first score.
  const Score* scores;
  u32 origin, begin, end;  // the column of position 0, and the segment's positions
  u32 edge;
  Score edge_score = {};
  Pack<Score, VECTOR> packs[LOADS] = {};  // of the next tile
  bool is_rewound = true;                 // shared memory has the first tile
  u64* list;
  KeyRange listed = KeyRange::none();
  u32 list_count = 0, unlisted = 0;

  // Lanes write neighbouring packs, and read LOADS in a row each. Neither has bank conflicts.
  __device__ static u32 swizzled(u32 pack) { return pack ^ pack / 8 % LOADS; }

  __device__ Score& in_tile(u32 position) const {
    return reinterpret_cast<Score*>(
        memory.tile)[position ^ position / (8 * VECTOR) % LOADS * VECTOR];
  }

  __device__ bool is_whole(u32 position) const {
    return position >= begin && position + VECTOR <= end;
  }

  __device__ u64 entry_at(u32 first, u32 position) const {
    return make_entry(Keys::from_bits(reinterpret_cast<BitsOf<Score>&>(in_tile(position))),
                      origin + first + position);
  }

  __device__ void load(u32 first) {
    const i64 stride = score_stride(row.args);
    const u32 own = first + lane_index() * VECTOR;
    const Score* source = keep_in_register(scores + own * stride);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (!is_whole(own + i * WARP * VECTOR)) continue;
      const Score* pack = source + i * WARP * VECTOR * stride;
      packs[i] = STRIDE == 1 ? ld_global<VECTOR>(pack) : ld_global_strided<VECTOR>(pack, stride);
    }
  }

  // Moves the loaded tile to shared memory, and starts the loads of the next.
  __device__ void stage(u32 first) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LOADS; ++i) memory.tile[swizzled(i * WARP + lane_index())] = packs[i];
    if (first + TILE < end) load(first + TILE);
    __syncwarp();
    if (edge < end && edge - first < TILE) in_tile(edge - first) = edge_score;
    __syncwarp();
  }

  // Fills `positions` for the tile in shared memory, and returns how many it holds. `count` entries
  // were wanted before it.
  __device__ u32 compact(u32 first, KeyRange range, u32 count, u32& lane_lower) {
    Pack<Score, VECTOR> own[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) own[i] = memory.tile[swizzled(lane_index() * LOADS + i)];
    const u32 lane_first = first + lane_index() * ITEMS;
    const auto bits_before = [&](u32 position) {
      return u32((1ull << min(position - min(position, lane_first), ITEMS)) - 1);
    };
    u32 present = bits_before(end) & ~bits_before(begin);
    if (range.low) {
      const u32 lower = keys_below<true>(own, range.low) & present;
      lane_lower += __popc(lower), present ^= lower;
    }
    const u32 k = row.args.k;
    u32 mask = keys_below<true>(own, range.high + (count < k)) & present;
    if (!__any_sync(FULL_MASK, mask)) return 0;
    u32 slot = warp_inclusive_sum(__popc(mask)), found = __shfl_sync(FULL_MASK, slot, WARP - 1);
    if (count < k && count + found > k + WARP) {
      if (count + slot - __popc(mask) >= k) mask &= keys_below<true>(own, range.high);
      slot = warp_inclusive_sum(__popc(mask)), found = __shfl_sync(FULL_MASK, slot, WARP - 1);
    }
    for (u16* target = memory.positions + slot; mask;) {
      const u32 bit = bfind(mask);
      mask ^= 1u << bit;
      *--target = lane_index() * ITEMS + bit;
    }
    __syncwarp();
    return found;
  }
};

// A warp's part of the entries that an earlier launch has left, with `Segment`'s interface.
struct ListSegment {
  const u64* list;
  u32 count;

  template <bool KEEPS_LIST, class Visit>
  __device__ u32 pass(KeyRange, bool, Visit visit) const {
    visit_list(list, count, visit);
    return 0;
  }
};
