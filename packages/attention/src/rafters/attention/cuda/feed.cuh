// A warp's own tokens of one tensor, visit after visit.
//
// With OWN_SLOTS, the next visit's wait in shared memory, where each lane reads what it copied.
// Without, they wait in L2, and are read once the registers are free.
#pragma once
#include "ring.cuh"

template <bool PACKED, int SLOT>
struct Feed {
  __device__ Feed(const Ring& ring, const char* tensor, const View& view)
      : ring(ring), tensor(tensor), view(view) {
    if constexpr (IS_STAGED) {
      stage(ring.now, true);
    } else {
      read(ring.now);
    }
  }

  // After `Ring::enter`.
  __device__ Own take() {
    if constexpr (IS_STAGED) {
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS; ++i) {
        coming.chunks[i / CHUNKS][i % CHUNKS] = staged_chunk(slot(), i * WARP * 16);
      }
    }
    return coming;
  }

  // After `take`.
  __device__ void request() {
    if constexpr (IS_STAGED) {
      stage(ring.next, ring.has_next());
    } else if constexpr (PACKED) {
      if (ring.has_next()) announce(ring.next);
    }
  }

  // When the taken tokens have had their last use.
  __device__ void refill() {
    if constexpr (!IS_STAGED) read(ring.has_next() ? Visit(ring.next) : Visit(ring.now));
  }

 private:
  static constexpr bool IS_STAGED = PACKED && config::OWN_SLOTS > 0;

  const Ring& ring;
  const char* tensor;
  const View& view;
  Own coming;

  __device__ u32 slot() const {
    return ring.strip.arguments.ring_bytes +
           (warp_index() * config::OWN_SLOTS + SLOT) * 16 * SLICE_BYTES + lane_index() * 16;
  }

  // Chunk number `first`, or the i-th that this lane has from there.
  __device__ const T* chunk(const Visit& visit, int half, u32 first, int i) const {
    return element<T, 16>(tensor, ring.strip.own_offset(view, visit, half, first)) +
           4 * i * Chunk::SIZE;
  }

  __device__ void stage(const Visit& visit, bool is_wanted) {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      copy_async_if<16>(is_wanted, shared_address(shared_memory) + slot() + i * WARP * 16,
                        chunk(visit, i / CHUNKS, ring.strip.first_chunk(), i % CHUNKS), true);
    }
    commit_copies();
  }

  __device__ void read(const Visit& visit) {
    const int first = ring.strip.first_chunk();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        coming.chunks[half][i] =
            PACKED ? load<Chunk::SIZE>(chunk(visit, half, first, i))
                   : gather_chunk(tensor, view, ring.strip.own_offset(view, visit, half),
                                  first + 4 * i);
      }
    }
  }

  // Each lane of a quad asks for 64 bytes.
  __device__ void announce(const Visit& visit) const {
    static_assert(CHUNKS <= 4);
    const int first = (ring.strip.slice * CHUNKS + in_quad() % CHUNKS) * 4;
    prefetch_line(chunk(visit, 0, first, 0));
    prefetch_line(chunk(visit, 1, first, 0));
  }
};
