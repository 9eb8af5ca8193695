// The additional keys and values, in records like the halo's. Every query sees them all.
//
// A block walks through one image after another, so shared memory holds those of two images.
#pragma once
#include "logits.cuh"
#include "strip.cuh"

// As a `Panel`, without a bias or a window.
struct ExtraPanel {
  SmemIterator iterator;
  int left;  // the keys from the next n-tile on

  template <int N>
  __device__ void make_logits(float (&scores)[N][4], const Arguments& arguments) const {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) {
      float& score = scores[i / 4][i % 4];
      const bool exists = i / 4 * 8 + i % 2 * 4 + quad_lane() < left;
      score = exists ? unbiased_logit(score, arguments) : -infinity();
    }
  }

  template <int N>
  __device__ void advance() {
    iterator.advance<N>();
    left -= 8 * N;
  }
};

struct ExtraKeys {
  const Strip& strip;
  const Iteration& iter;

  // By the whole block. The copies join the next group of `cp.async`.
  __device__ void fetch(const Tensors& tensors) const {
    const Arguments& arguments = strip.arguments;
#pragma unroll 1
    for (u32 key = threadIdx.x / 4; key < padded_count(); key += blockDim.x / 4) {
      copy<Channels<D, EXTRA_PACKED>>(key, START<FIRST>, tensors.extra_k, arguments.extra_k);
      copy<Channels<DV, EXTRA_PACKED>>(key, START<SECOND>, tensors.extra_v, arguments.extra_v);
    }
  }

  __device__ ExtraPanel panel() const {
    const u32 first = record(0) + strip.d_split * SPLIT_BYTES;
    return {SmemIterator(first, 8 * RECORD_BYTES, 0), strip.arguments.extra_keys};
  }

 private:
  __device__ u32 padded_count() const { return u32(strip.arguments.extra_keys + 15) / 16 * 16; }

  __device__ u32 record(u32 key) const {
    return strip.arguments.extra_start + ((iter.image & 1) * padded_count() + key) * RECORD_BYTES;
  }

  template <class Source>
  __device__ void copy(u32 key, int start, const char* tensor, const Strides& strides) const {
    const u32 offset = iter.image * strides.batch + strip.staged_head(iter) * strides.head +
                       key * strides.position[COLUMNS] + Source::offset_of(quad_lane());
#pragma unroll
    for (int byte = 0; byte < TOKEN_BYTES; byte += QUAD_BYTES) {
      Source::copy(true, chunk_offset(record(key), quad_lane()) + start + byte, tensor, strides,
                   offset, quad_lane(), byte, key < strip.arguments.extra_keys);
    }
  }
};
