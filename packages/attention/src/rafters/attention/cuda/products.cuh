// A warp's products between its 16 own tokens, in registers, and staged tokens, in shared memory.
//
// Staged tokens come in octets: 8 neighbours along the columns. Lane 4 g + t holds the scores of
// own tokens g and g + 8 (its two halves) with tokens t and t + 4 of an octet, as [2 half + side].
//
// A sum over channels may take them in any order. So each lane reads 16 adjacent bytes, and own
// tokens need no exchange between lanes.
//
// float32 takes three TF32 products (Ootomo and Yokota). The tensor cores truncate their sums, so
// they add only 16 terms, and the rest is added outside.
#pragma once
#include <rafters/mma.cuh>

#include "partner.cuh"

constexpr bool IS_FLOAT = is_same<T, float>;
using Chunk = Pack<T, 16 / sizeof(T)>;
constexpr int TOKEN_BYTES = config::D * sizeof(T);
constexpr int QUAD_BYTES = 4 * Chunk::BYTES;
constexpr int SLICE_BYTES = TOKEN_BYTES / config::SLICES;  // of one token, in one warp
constexpr int CHUNKS = SLICE_BYTES / QUAD_BYTES;           // of one token, in one lane

// A staged token: its two tensors, then 16 bytes that spread tokens over the banks.
constexpr int FIRST = 0, SECOND = TOKEN_BYTES, SPARE = 2 * TOKEN_BYTES;
constexpr int RECORD_BYTES = SPARE + 16;

__device__ inline int quad() { return lane_index() / 4; }
__device__ inline int in_quad() { return threadIdx.x % 4; }

// 0, 4, 1, 5, ...: neighbours in this order lie half of the banks apart.
__device__ inline int interleaved(int i) { return i / 2 + i % 2 * 4; }

// The 16 bytes number `chunk` of the token at `offset`, in a tensor whose rows are not packed.
__device__ inline Chunk gather_chunk(const char* tensor, const View& view, u32 offset, u32 chunk) {
  offset += chunk * Chunk::SIZE * view.channel;
  return gather<Chunk::SIZE>(element<T>(tensor, offset), view.channel);
}

// An offset that is less than one lap past the ring's end.
__device__ inline u32 wrapped(u32 offset, u32 ring_bytes) {
  return min(offset, offset - ring_bytes);
}

struct Own {
  Chunk chunks[2][CHUNKS];

  // A product wants the halves' words in turns. A plain copy would be made anew for each one.
  __device__ Own rearranged() const {
    Own own = *this;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) own.chunks[i % 2][i / 2].forget();
    return own;
  }
};

// Goes from octet to octet: down the ring's rows, or along a sequence.
struct Cursor {
  u32 direct, transposed;  // this lane's offsets, for the two kinds of product
  u32 row_bytes, ring_bytes;

  __device__ Cursor(u32 octet, const Arguments& arguments)
      : row_bytes(arguments.row_bytes), ring_bytes(arguments.ring_bytes) {
    const int lane = lane_index();
    direct = octet + interleaved(quad()) * RECORD_BYTES + in_quad() * 16;
    if constexpr (IS_FLOAT) {
      transposed = octet + in_quad() * RECORD_BYTES + interleaved(quad()) * 16;
    } else {
      const u32 in_first = octet + interleaved(lane % 8) * RECORD_BYTES + lane / 16 * 16;
      transposed = after(in_first, lane / 8 % 2);
    }
  }

  __device__ u32 after(u32 offset, int octets) const {
    if constexpr (IS_SEQUENCE) return offset + octets * 8 * RECORD_BYTES;
    return wrapped(offset + octets * row_bytes, ring_bytes);
  }

  // In the products' own steps, so that the compiler shares them.
  template <int N>
  __device__ void advance() {
#pragma unroll
    for (int i = 0; i < N; ++i) direct = after(direct, 1);
#pragma unroll
    for (int i = 0; i < N; i += 2) transposed = after(transposed, 2);
  }
};

__device__ inline Chunk staged_chunk(u32 offset, int constant) {
  const uint4 words = *reinterpret_cast<const uint4*>(shared_memory + offset + constant);
  return {{words.x, words.y, words.z, words.w}};
}

// Four words of an operand. In float32, as the sum of two TF32 numbers.
struct Operand {
  u32 high[4], low[4];

  // `zero` is a 0 that the compiler cannot see. Else it keeps both parts of every own token alive.
  __device__ Operand(u32 a, u32 b, u32 c, u32 d, u32 zero = 0) : high{a, b, c, d} {
    if constexpr (IS_FLOAT) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float whole = __uint_as_float(high[i]);
        high[i] = (high[i] + (0x1000 | zero)) & 0xffffe000;
        low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
      }
    }
  }
};

// Two steps along k. With the operands swapped, OWNS_KEYS adds the same terms in the same order, so
// all kernels get the same bits for a logit.
__device__ inline void add_product(float (&sums)[4], const Operand (&a)[2], const Operand& b) {
  float part[4] = {};
  if constexpr (IS_FLOAT) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool a_is_low = i / 2 == config::OWNS_KEYS;
      const u32* words = (a_is_low ? b.high : b.low) + i % 2 * 2;
      multiply_add<T>(part, a_is_low ? a[i % 2].low : a[i % 2].high, words[0], words[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    multiply_add<T>(IS_FLOAT ? part : sums, a[i].high, b.high[2 * i], b.high[2 * i + 1]);
  }
  if constexpr (IS_FLOAT) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

// `other(n, i)` is this lane's chunk i of octet n.
template <int N, class Other>
__device__ void dot_with(float (&scores)[N][4], const Own& own, u32 zero, Other other) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    const u32 *x = own.chunks[0][i].words, *y = own.chunks[1][i].words;
    const Operand a[2] = {{x[0], y[0], x[1], y[1], zero}, {x[2], y[2], x[3], y[3], zero}};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Chunk b = other(n, i);
      add_product(scores[n], a, {b.words[0], b.words[1], b.words[2], b.words[3]});
    }
  }
}

// The dot products of the own tokens with N octets of the staged TENSOR.
template <int TENSOR, int N>
__device__ void dot(float (&scores)[N][4], const Own& own, const Cursor& cursor) {
  u32 offsets[N] = {cursor.direct};
#pragma unroll
  for (int n = 1; n < N; ++n) offsets[n] = cursor.after(offsets[n - 1], 1);
  dot_with(scores, own, cursor.direct >> 31,
           [&](int n, int i) { return staged_chunk(offsets[n], TENSOR + i * QUAD_BYTES); });
}

// Each own token of `a` with the same one of `b`, with the bits that `dot` would give.
__device__ inline void dot_pairwise(float (&results)[2], const Own& a, const Own& b,
                                    Partner& partner) {
  float scores[2][4];
  dot_with(scores, a, 0, [&](int half, int i) { return b.chunks[half][i]; });
  partner.add(scores);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float diagonal = quad() % 2 ? scores[half][2 * half + 1] : scores[half][2 * half];
    results[half] = __shfl_sync(ALL_LANES, diagonal, quad() / 2, 4);
  }
}

// For each own token, a weighted sum of staged tokens.
struct Sums {
  static constexpr int OCTETS_OF_CHANNELS = config::D / config::SLICES / 8;

  float values[OCTETS_OF_CHANNELS][4] = {};

  template <int TENSOR, int N>
  __device__ void add(const float (&weights)[N][4], const Cursor& cursor) {
    u32 offset = cursor.transposed;
#pragma unroll
    for (int n = 0; n < N; n += 2, offset = cursor.after(offset, 2)) {
      if constexpr (IS_FLOAT) {
        add_floats<TENSOR>(weights[n], weights[n + 1], offset, cursor.after(offset, 1));
      } else {
        add_halves(weights[n], weights[n + 1], offset + TENSOR);
      }
    }
  }

  __device__ void multiply(int half, float factor) {
#pragma unroll
    for (auto& four : values) four[2 * half] *= factor, four[2 * half + 1] *= factor;
  }

  // All lanes call this. `first` is where this lane's first chunk of that `half` goes.
  __device__ void write(T* first, int half, bool exists) const {
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      store_if(exists, first + 4 * i * Chunk::SIZE, gathered(half, i));
    }
  }

 private:
  __device__ static u32 pair(const float* two) {
    return Pack<T, 2>::from({two[0], two[1]}).words[0];
  }

  __device__ void add_halves(const float (&x)[4], const float (&y)[4], u32 offset) {
    const u32 a[4] = {pair(x), pair(x + 2), pair(y), pair(y + 2)};
#pragma unroll
    for (int i = 0; i < OCTETS_OF_CHANNELS; i += 2) {
      u32 b[4];
      load_transposed_matrices(b, shared_address(shared_memory) + offset + i * 16);
      multiply_add<T>(values[i], a, b[0], b[1]);
      multiply_add<T>(values[i + 1], a, b[2], b[3]);
    }
  }

  template <int TENSOR>
  __device__ void add_floats(const float (&x)[4], const float (&y)[4], u32 first, u32 second) {
    const auto bits = [](float value) { return __float_as_uint(value); };
    const Operand a[2] = {{bits(x[0]), bits(x[2]), bits(x[1]), bits(x[3])},
                          {bits(y[0]), bits(y[2]), bits(y[1]), bits(y[3])}};
#pragma unroll
    for (int i = 0; i < OCTETS_OF_CHANNELS; i += 4) {
      Chunk b[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        b[k] = staged_chunk(k < 2 ? first : second, TENSOR + k % 2 * 4 * RECORD_BYTES + i * 32);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        add_product(values[i + j], a, {b[0].words[j], b[1].words[j], b[2].words[j], b[3].words[j]});
      }
    }
  }

  // The 16 adjacent bytes that this lane writes as its chunk i.
  __device__ Chunk gathered(int half, int i) const {
    Chunk chunk;
    u32* words = chunk.words;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      words[j] = IS_FLOAT ? __float_as_uint(values[i / 2 * 4 + j][2 * half + i % 2])
                          : pair(values[4 * i + j] + 2 * half);
    }
    if constexpr (!IS_FLOAT) transpose_in_quad(chunk.words);
    return chunk;
  }
};
