// A thread's part of a row's window, in registers: up to 32 ITEMS, as scores and later as keys.
#pragma once

#include "arguments.cuh"

constexpr int LOADS = ITEMS / PACK;
constexpr u32 LOAD_STRIDE = CLUSTER * THREADS * PACK;

class RowKeys {
 public:
  u32 keys[ITEMS];

  __device__ explicit RowKeys(const Row& row)
      : row(row),
        head(row.unaligned_head()),
        body((row.length() - head) / PACK * PACK),
        first(((warp_index() * CLUSTER + blockIdx.x % CLUSTER) * WARP + lane_index()) * PACK) {}

  // Starts the loads.
  __device__ void load() {
    const i64 stride = score_stride(row.args);
    const Score* source = keep_in_register(row.score(row.begin + head + first));
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      packs[i] = {};
      if (position(i * PACK) < body) packs[i] = ld_global<PACK>(source + i * LOAD_STRIDE * stride);
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i) ragged[i] = {};
    if (!has_ragged(0)) return;
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (has_ragged(i)) {
        ragged[i] = ld_global<1>(row.score(row.begin + column_at(ragged_position() + i)));
      }
    }
  }

  // Waits for the loads. Positions beyond the window get the key `absent`.
  template <class Key>
  __device__ void make_keys(Key key_of_score, u32 absent) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) keys[i] = key_of_score(packs[i / PACK][i % PACK]);
    if (position(ITEMS - 1) < body) return;
    u32 rest[PACK];
#pragma unroll
    for (int i = 0; i < PACK; ++i) rest[i] = has_ragged(i) ? key_of_score(ragged[i][0]) : absent;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (position(i / PACK * PACK) >= body) keys[i] = rest[i % PACK], rest[i % PACK] = absent;
    }
  }

  // Counted from the window's start.
  __device__ u32 column(u32 item) const { return column_at(position(item)); }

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

  // Once the k-th key is known, selection goes on among its ties by column. Better scores get the
  // key 0, and ties their column plus 1.
  __device__ void break_ties(u32 key) {
    // Without this, the compiler computes the columns for rows that have no ties too.
    const u32 start = keep_in_register(first + head + 1);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 tied = start + offset(i), untied = keys[i] < key ? 0 : NO_KEY;
      keys[i] = keys[i] == key ? tied : untied;
    }
    // The window's unaligned head has the positions after its end.
    if (head == 0 || !has_ragged(0)) return;
#pragma unroll
    for (u32& own : keys) own -= own - 1 - row.length() < head ? row.length() : 0;
  }

 private:
  const Row& row;
  const u32 head, body;  // whole aligned packs fill the positions up to `body`
  const u32 first;
  Pack<Score, PACK> packs[LOADS];
  Pack<Score, 1> ragged[PACK];  // the thread's first pack beyond the body

  __device__ static u32 offset(u32 item) { return item / PACK * LOAD_STRIDE + item % PACK; }
  __device__ u32 position(u32 item) const { return first + offset(item); }
  __device__ u32 ragged_position() const {
    return body + (first + LOAD_STRIDE - body % LOAD_STRIDE) % LOAD_STRIDE;
  }
  __device__ bool has_ragged(int i) const {
    return PACK > 1 && ragged_position() + i < row.length();
  }
  __device__ u32 column_at(u32 at) const { return min(at + head, at + head - row.length()); }
};
