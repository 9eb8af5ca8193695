// With D_SPLITS = 2, two adjacent warps have the same tile and half of the head dim each, as one
// warp would lack the registers. They add up their partial scores through shared memory.
#pragma once
#include "arguments.cuh"

struct SplitD {
  static constexpr int BYTES = EXCHANGED_TILES * WARP * 16;

  u32 outbox, inbox, barrier;

  __device__ SplitD(const Arguments& arguments, int d_split) {
    const int tile = warp_index() / 2;
    const u32 pair = arguments.split_d_start + tile * 2 * BYTES + lane_index() * 16;
    outbox = pair + d_split * BYTES, inbox = pair + !d_split * BYTES, barrier = 1 + tile;
  }

  // Each warp next writes where it has just read, so one barrier per exchange is enough.
  template <int N, class... More>
  __device__ void add(float (&scores)[N][4], More&... more) {
    if constexpr (D_SPLITS > 1) {
      int index = 0;
      send(scores, index), (send(more, index), ...);
      bar_sync<2 * WARP>(barrier);
      index = 0;
      receive(scores, index), (receive(more, index), ...);
      const u32 read = inbox;
      inbox = outbox, outbox = read;
    }
  }

 private:
  template <int N>
  __device__ void send(const float (&scores)[N][4], int& index) const {
#pragma unroll
    for (const auto& s : scores) {
      reinterpret_cast<float4*>(shared_memory + outbox)[WARP * index++] = {s[0], s[1], s[2], s[3]};
    }
  }

  template <int N>
  __device__ void receive(float (&scores)[N][4], int& index) const {
#pragma unroll
    for (auto& s : scores) {
      const float4 theirs = reinterpret_cast<float4*>(shared_memory + inbox)[WARP * index++];
      s[0] += theirs.x, s[1] += theirs.y, s[2] += theirs.z, s[3] += theirs.w;
    }
  }
};
