// A thread's share of a window, in registers.
//
// A score's place counts from the window's first aligned column, and the columns before that come
// last. A cluster's warps take runs of 32 packs in turn, so any stretch of winners is spread.
//
// Settings:
//   ITEMS     scores that a thread holds, up to 32
//   THREADS   in a block
//   CLUSTER   blocks that share a row
#pragma once
#include <rafters/warp.cuh>

#include "layout.cuh"

constexpr int LOADS = ITEMS / PACK;
constexpr u32 TURN = CLUSTER * THREADS * PACK;

class Share {
 public:
  u32 keys[ITEMS];

  __device__ explicit Share(const Row& row)
      : row(row),
        head(row.unaligned_head()),
        body((row.length() - head) / PACK * PACK),
        first(((warp_index() * CLUSTER + blockIdx.x % CLUSTER) * WARP + lane_index()) * PACK) {}

  // Starts the loads.
  __device__ void fetch() {
    const i64 stride = score_stride(row.args);
    const Score* source = pinned(row.score(row.begin + head + first));
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      packs[i] = {};
      if (place(i * PACK) < body) packs[i] = load<PACK>(source + i * TURN * stride);
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) ragged[i] = {};
    if (!has_ragged(0)) return;
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (has_ragged(i)) ragged[i] = load<1>(row.score(row.begin + column_at(ragged_place() + i)));
    }
  }

  // Waits for them. Places beyond the window get the key `absent`.
  template <class Key>
  __device__ void make_keys(Key key_of_score, u32 absent) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) keys[i] = key_of_score(packs[i / PACK][i % PACK]);
    if (place(ITEMS - 1) < body) return;
    u32 rest[PACK];
#pragma unroll
    for (int i = 0; i < PACK; ++i) rest[i] = has_ragged(i) ? key_of_score(ragged[i][0]) : absent;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (place(i / PACK * PACK) >= body) keys[i] = rest[i % PACK], rest[i % PACK] = absent;
    }
  }

  // Counted from the window's start.
  __device__ u32 column(u32 item) const { return column_at(place(item)); }

  // A bit for each item with a lower key.
  __device__ u32 below(u32 key) const {
    u32 mask = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      asm("{ .reg .pred p; setp.lt.u32 p, %1, %2; @p or.b32 %0, %0, %3; }"
          : "+r"(mask)
          : "r"(keys[i]), "r"(key), "r"(1u << i));
    }
    return mask;
  }

  // From here on, better scores have the key 0, and those that tie have their column plus 1.
  __device__ void break_ties(u32 key) {
    first = pinned(first);  // or the columns are worked out ahead, for rows without ties too
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      keys[i] = keys[i] == key ? column(i) + 1 : keys[i] < key ? 0 : NO_KEY;
    }
  }

 private:
  const Row& row;
  const u32 head, body;  // the whole aligned packs fill the places up to `body`
  u32 first;
  Pack<Score, PACK> packs[LOADS];
  Pack<Score, 1> ragged[PACK];  // the thread's first pack beyond the body

  __device__ u32 place(u32 item) const { return first + item / PACK * TURN + item % PACK; }
  __device__ u32 ragged_place() const { return body + (first + TURN - body % TURN) % TURN; }
  __device__ bool has_ragged(int i) const { return PACK > 1 && ragged_place() + i < row.length(); }
  __device__ u32 column_at(u32 at) const { return min(at + head, at + head - row.length()); }
};
