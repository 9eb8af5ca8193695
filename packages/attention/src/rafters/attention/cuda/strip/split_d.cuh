// With D_SPLITS = 2, two adjacent warps have the same tile and half of the head dim each, as one
// warp would lack the registers. They add up their partial scores through shared memory.
#pragma once
#include "operands.cuh"

struct SplitD {
  static constexpr int BYTES = EXCHANGED_TILES * WARP * 16;

  u32 outbox, inbox, barrier;

  __device__ explicit SplitD(u32 start) {
    const u32 first = start + lane_index() * 16;
    outbox = first + warp_index() * BYTES, inbox = first + (warp_index() ^ 1) * BYTES;
    barrier = 1 + warp_index() / 2;
  }

  // BYTES that are this warp's alone until its next exchange.
  __device__ char* scratch() const { return shared_memory + (outbox - lane_index() * 16); }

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

  // For more n-tiles than one exchange holds.
  template <int N, int DONE = 0>
  __device__ void add_in_turns(float (&scores)[N][4]) {
    if constexpr (D_SPLITS > 1 && DONE < N) {
      constexpr int COUNT = N - DONE < EXCHANGED_TILES ? N - DONE : EXCHANGED_TILES;
      add(reinterpret_cast<float (&)[COUNT][4]>(scores[DONE]));
      add_in_turns<N, DONE + COUNT>(scores);
    }
  }

 private:
  template <int N>
  __device__ void send(const float (&scores)[N][4], int& index) const {
#pragma unroll
    for (const auto& s : scores) {
      st_shared(shared_address(shared_memory) + outbox + WARP * 16 * index++, s);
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
