// A token's channels in global memory, in chunks of 16 bytes.
//
// Shared memory and registers hold PADDED_D channels of every tensor. Those past the tensor's own
// D or DV are loaded as zeros, and never stored.
#pragma once
#include "operands.cuh"

using Chunk = Pack<T, 16 / sizeof(T)>;
constexpr int TOKEN_BYTES = PADDED_D * sizeof(T);

// Wider values are taken in so many pieces: see wide_values.cu.
constexpr int PIECES = (DV + PADDED_D - 1) / PADDED_D;
constexpr bool IS_WIDE = PIECES > 1;

// Of a tensor with DIM channels. A PACKED one is accessed ACCESS_BYTES at a time, and any other
// element by element.
//
// A lane's chunks are `byte`, a constant, past its first one, which has the number `chunk`.
template <int DIM, bool PACKED = true>
struct Channels {
  // What to add to a token's offset for this lane's first chunk. The functions below take the sum.
  __device__ static u32 offset_of(u32 chunk) { return PACKED * chunk * ACCESSES; }

  __device__ static Chunk read(const char* tensor, const Strides& strides, u32 offset, u32 chunk,
                               int byte) {
    if constexpr (!PACKED) {
      const int first = (16 * chunk + byte) / sizeof(T), count = IS_WHOLE ? DIM : DIM - first;
      const T* source = element<T>(tensor, offset + first * strides.channel);
      return ld_global_strided<Chunk::SIZE>(source, strides.channel, count);
    }
    Chunk whole = {};
#pragma unroll
    for (int i = 0; i < ACCESSES; ++i, byte += ACCESS_BYTES) {
      if (!has(chunk, byte)) continue;
      const Access part = ld_global<Access::SIZE>(address(tensor, offset, byte));
#pragma unroll
      for (int j = 0; j < WORDS; ++j) whole.words[i * WORDS + j] = part.words[j];
    }
    return whole;
  }

  // Starts a copy to `target` in shared memory, of zeros unless the token `exists`.
  __device__ static void copy(bool predicate, u32 target, const char* tensor,
                              const Strides& strides, u32 offset, u32 chunk, int byte,
                              bool exists) {
    if constexpr (PACKED) {
#pragma unroll
      for (int i = 0; i < 16; i += ACCESS_BYTES) {
        cp_async_if<ACCESS_BYTES>(predicate, shared_address(shared_memory) + target + i,
                                  address(tensor, offset, byte + i), exists & has(chunk, byte + i));
      }
    } else if (predicate) {
      *reinterpret_cast<Chunk*>(shared_memory + target) =
          exists ? read(tensor, strides, offset, chunk, byte) : Chunk{};
    }
  }

  __device__ static void write(bool predicate, char* tensor, u32 offset, u32 chunk, int byte,
                               const Chunk& whole) {
#pragma unroll
    for (int i = 0; i < ACCESSES; ++i, byte += ACCESS_BYTES) {
      Access part;
#pragma unroll
      for (int j = 0; j < WORDS; ++j) part.words[j] = whole.words[i * WORDS + j];
      st_global_if(predicate & has(chunk, byte), address(tensor, offset, byte), part);
    }
  }

  __device__ static T* address(const char* tensor, u32 offset, int byte) {
    return element<T, ACCESS_BYTES>(tensor, offset) + byte / int(sizeof(T));
  }

 private:
  using Access = Pack<T, ACCESS_BYTES / sizeof(T)>;
  static constexpr int ACCESSES = 16 / ACCESS_BYTES, WORDS = ACCESS_BYTES / 4;
  static constexpr bool IS_WHOLE = DIM % PADDED_D == 0;

  __device__ static bool has(u32 chunk, int byte) {
    return IS_WHOLE || 16 * chunk + byte < DIM * sizeof(T);
  }
};
