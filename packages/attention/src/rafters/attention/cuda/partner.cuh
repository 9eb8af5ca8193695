// With SLICES = 2, two adjacent warps have the same tile, and half of the channels each: one would
// lack the registers. They add up their dot products through shared memory.
#pragma once
#include "arguments.cuh"

struct Partner {
  static constexpr int BYTES = config::SHARED_OCTETS * WARP * 16;

  u32 outbox, inbox, barrier;

  __device__ Partner(const Arguments& arguments, int slice) {
    const int tile = warp_index() / 2;
    const u32 pair = arguments.partners_start + tile * 2 * BYTES + lane_index() * 16;
    outbox = pair + slice * BYTES, inbox = pair + !slice * BYTES, barrier = 1 + tile;
  }

  // Each next writes where it has just read, so one barrier does.
  template <int N, class... More>
  __device__ void add(float (&scores)[N][4], More&... more) {
    if constexpr (config::SLICES > 1) {
      int place = 0;
      send(scores, place), (send(more, place), ...);
      await_threads<2 * WARP>(barrier);
      place = 0;
      receive(scores, place), (receive(more, place), ...);
      const u32 read = inbox;
      inbox = outbox, outbox = read;
    }
  }

 private:
  template <int N>
  __device__ void send(const float (&scores)[N][4], int& place) const {
#pragma unroll
    for (const auto& s : scores) {
      reinterpret_cast<float4*>(shared_memory + outbox)[WARP * place++] = {s[0], s[1], s[2], s[3]};
    }
  }

  template <int N>
  __device__ void receive(float (&scores)[N][4], int& place) const {
#pragma unroll
    for (auto& s : scores) {
      const float4 theirs = reinterpret_cast<float4*>(shared_memory + inbox)[WARP * place++];
      s[0] += theirs.x, s[1] += theirs.y, s[2] += theirs.z, s[3] += theirs.w;
    }
  }
};
