// Loads a warp's own tile of one tensor, one iteration ahead.
//
// With OWN_SLOTS, `cp.async` prefetches it into shared memory, where each lane reads what it
// copied. Without, it is prefetched into L2, and loaded once the registers are free.
#pragma once
#include "halo_buffer.cuh"

template <int DIM, bool PACKED, int SLOT>
struct OwnTileLoader {
  __device__ OwnTileLoader(const HaloBuffer& buffer, const char* tensor, const Strides& strides)
      : buffer(buffer), tensor(tensor), strides(strides) {
    if constexpr (IS_STAGED) {
      stage(buffer.now, true);
    } else {
      read(buffer.now);
    }
  }

  // After `HaloBuffer::enter`.
  __device__ OwnTile take() {
    if constexpr (IS_STAGED) {
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS; ++i) {
        next_tile.chunks[i / CHUNKS][i % CHUNKS] = staged_chunk(slot(), i * WARP * 16);
      }
    }
    return next_tile;
  }

  // Starts the prefetch for the next iteration. It must follow `take`.
  __device__ void prefetch() {
    if constexpr (IS_STAGED) {
      stage(buffer.next, buffer.has_next());
    } else if constexpr (PACKED) {
      if (buffer.has_next()) prefetch_to_l2(buffer.next);
    }
  }

  // Call this after the last use of what `take` returned.
  __device__ void refill() {
    if constexpr (!IS_STAGED) {
      read(buffer.has_next() ? Iteration(buffer.next) : Iteration(buffer.now));
    }
  }

 private:
  using Source = Channels<DIM, PACKED>;
  static constexpr bool IS_STAGED = PACKED && OWN_SLOTS > 0;

  const HaloBuffer& buffer;
  const char* tensor;
  const Strides& strides;
  OwnTile next_tile;

  __device__ u32 slot() const {
    return buffer.strip.arguments.buffer_bytes +
           (warp_index() * OWN_SLOTS + SLOT) * 16 * SPLIT_BYTES + lane_index() * 16;
  }

  __device__ u32 offset(const Iteration& iter, int r, u32 chunk) const {
    return buffer.strip.own_offset(strides, iter, r, Source::offset_of(chunk));
  }

  __device__ void stage(const Iteration& iter, bool predicate) {
    const int first = buffer.strip.first_chunk();
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      Source::copy(predicate, slot() + i * WARP * 16, tensor, strides,
                   offset(iter, i / CHUNKS, first), first, i % CHUNKS * QUAD_BYTES, true);
    }
    cp_async_commit();
  }

  __device__ void read(const Iteration& iter) {
    const int first = buffer.strip.first_chunk();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        next_tile.chunks[r][i] =
            Source::read(tensor, strides, offset(iter, r, first), first, i * QUAD_BYTES);
      }
    }
  }

  // Each lane of a quad asks for 64 bytes.
  __device__ void prefetch_to_l2(const Iteration& iter) const {
    static_assert(CHUNKS <= 4);
    const int first = (buffer.strip.d_split * CHUNKS + quad_lane() % CHUNKS) * 4;
    prefetch_l2(Source::address(tensor, offset(iter, 0, first), 0));
    prefetch_l2(Source::address(tensor, offset(iter, 1, first), 0));
  }
};

// In the place of a tensor that saved scores or a whole box make unnecessary.
struct NoLoader {
  __device__ NoLoader(const HaloBuffer&, const char*, const Strides&) {}
  __device__ OwnTile take() { return {}; }
  __device__ void prefetch() {}
  __device__ void refill() {}
};

template <int DIM, bool PACKED, int SLOT>
using LoaderUnlessSaved = conditional_t<SAVED_SCORES, NoLoader, OwnTileLoader<DIM, PACKED, SLOT>>;
