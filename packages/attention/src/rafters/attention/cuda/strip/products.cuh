// A warp's `mma.sync` products between its 16 own tokens, in registers, and staged tokens.
//
// Staged tokens come in n-tiles: 8 neighbours along the columns, the N of one `mma`. Lane 4 g + t
// holds the scores of own tokens g and g + 8 (r = 0, 1) with tokens t and t + 4 of an n-tile (c =
// 0, 1), at index 2 r + c. A sum over channels may take them in any order. So each lane reads
// chunks of 16 adjacent bytes, and own tokens need no exchange between lanes.
#pragma once
#include "../window.cuh"
#include "channels.cuh"
#include "tf32.cuh"

constexpr int QUAD_BYTES = 4 * Chunk::BYTES;
constexpr int SPLIT_BYTES = TOKEN_BYTES / D_SPLITS;  // of one token, in one warp
constexpr int CHUNKS = SPLIT_BYTES / QUAD_BYTES;     // of one token, in one lane

// A staged token's record has its two tensors (K and V, or Q and dO), and a spare odd multiple of
// 16 bytes, which avoids bank conflicts and holds what was saved of a query.
//
// `cp.async` fetches a sector twice if its target straddles a multiple of 32 bytes. So every other
// record has its spare bytes first, and swaps each sector's two chunks to keep the banks apart. A
// row has an even number of records, so all of a column's are alike.
constexpr int FIRST = 0, SECOND = 1;
constexpr int RECORD_BYTES = (IS_WIDE ? 1 : 2) * TOKEN_BYTES + SPARE_BYTES;

// Of a TENSOR in a record. With wide values, the record holds either.
template <int TENSOR>
constexpr int START = IS_WIDE ? 0 : TENSOR * TOKEN_BYTES;

// Of a warp's channels of a staged TENSOR, so many may be other than padding.
template <int TENSOR>
constexpr int USED_CHANNELS = D_SPLITS > 1      ? PADDED_D / D_SPLITS
                              : TENSOR == FIRST ? D
                              : IS_WIDE         ? PADDED_D
                                                : DV;

// Of a 16-byte chunk of the FIRST tensor. Those of later sectors are whole sectors further on.
__device__ inline u32 chunk_offset(u32 record, u32 chunk) {
  const u32 swap = record & 16;
  return record + swap * (SPARE_BYTES / 16) + (chunk * 16 ^ swap);
}

__device__ inline u32 spare_offset(u32 record) {
  return record + (record & 16 ? 0 : RECORD_BYTES - SPARE_BYTES);
}

__device__ inline int quad_index() { return lane_index() / 4; }
__device__ inline int quad_lane() { return threadIdx.x % 4; }

// 0, 4, 1, 5, ...: neighbours in this order lie half of the banks apart.
__device__ inline int interleaved(int i) { return i / 2 + i % 2 * 4; }

// A word with these bits set. The range may pass both of its ends, but its own are not negative.
__device__ inline u32 bits_of(Range span) {
  return __funnelshift_lc(0, ~0u, span.first) & ~__funnelshift_lc(0, ~0u, span.end);
}

// Wraps an offset around a circular buffer. It must be below twice the buffer's size. A size
// of 0 wraps nothing.
__device__ inline u32 wrapped(u32 offset, u32 buffer_bytes) {
  return min(offset, offset - buffer_bytes);
}

struct OwnTile {
  Chunk chunks[2][CHUNKS];

  // `mma` needs the two tokens' words interleaved. Without this, the compiler would move them into
  // that order again for each product.
  __device__ OwnTile rearranged() const {
    OwnTile own = *this;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) own.chunks[i % 2][i / 2].make_opaque();
    return own;
  }
};

// Steps from n-tile to n-tile: down the halo buffer's rows, or along a sequence.
struct SmemIterator {
  u32 direct, transposed;  // this lane's offsets, for `mma_nt` and for `Accumulator::add`
  int to_spare;            // from `direct` to the spare bytes of this lane's first score's token
  u32 row_bytes, buffer_bytes;

  __device__ SmemIterator(u32 n_tile, u32 row_bytes, u32 buffer_bytes)
      : row_bytes(row_bytes), buffer_bytes(buffer_bytes) {
    const int lane = lane_index();
    direct = chunk_offset(n_tile + interleaved(quad_index()) * RECORD_BYTES, quad_lane());
    to_spare = spare_offset(n_tile + quad_lane() * RECORD_BYTES) - direct;
    if constexpr (IS_FLOAT) {
      transposed = chunk_offset(n_tile + quad_lane() * RECORD_BYTES, interleaved(quad_index()));
    } else {
      const u32 in_first = chunk_offset(n_tile + interleaved(lane % 8) * RECORD_BYTES, lane / 16);
      transposed = after(in_first, lane / 8 % 2);
    }
  }

  __device__ u32 after(u32 offset, int n_tiles) const {
    if constexpr (IS_SEQUENCE) return offset + n_tiles * 8 * RECORD_BYTES;
    return wrapped(offset + n_tiles * row_bytes, buffer_bytes);
  }

  // Takes the same steps as the products do, so that the compiler shares their address arithmetic.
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

// `other(n, i)` is this lane's chunk i of n-tile n.
template <int TENSOR, Tf32 MODE = Tf32::ROUNDED, int N, class Other>
__device__ void mma_nt_with(float (&scores)[N][4], const OwnTile& own, u32 zero, Other other) {
  constexpr float ZERO = IS_FLOAT && MODE != Tf32::UNPROMOTED ? -0.f : 0;  // -0 + x is x
  constexpr bool IS_LONG = IS_FLOAT && N > (D_SPLITS > 1 ? 2 : 8);
  float corrections[N][4] = {};
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) scores[i / 4][i % 4] = ZERO;
#pragma unroll
  for (int i = 0; i * 4 * Chunk::SIZE < USED_CHANNELS<TENSOR>; ++i) {
    // A branch that is never taken. In one basic block, ptxas puts off the promotions until it has
    // no registers left to overlap the products.
    if (IS_LONG && i > 0 && blockIdx.z > i) continue;
    const u32 *x = own.chunks[0][i].words, *y = own.chunks[1][i].words;
    const Operand a[2] = {{x[0], y[0], x[1], y[1], zero}, {x[2], y[2], x[3], y[3], zero}};
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Chunk b = other(n, i);
      add_product<MODE>(scores[n], corrections[n], a, b.words);
    }
  }
  add_corrections<MODE>(scores, corrections);
}

// own x staged^T, over N n-tiles of the staged TENSOR: S = Q K^T, for one.
template <int TENSOR, Tf32 MODE = Tf32::ROUNDED, int N>
__device__ void mma_nt(float (&scores)[N][4], const OwnTile& own, const SmemIterator& iterator) {
  u32 offsets[N] = {iterator.direct};
#pragma unroll
  for (int n = 1; n < N; ++n) offsets[n] = iterator.after(offsets[n - 1], 1);
  mma_nt_with<TENSOR, MODE>(scores, own, iterator.direct >> 31, [&](int n, int i) {
    return staged_chunk(offsets[n], START<TENSOR> + i * QUAD_BYTES);
  });
}

// The dot product of each token's DV channels in `a` and in `b`, rounded as in `mma_nt`.
// `add_splits` completes sums that cover only a part of the head dim.
__device__ void row_dots(float (&results)[2], const OwnTile& a, const OwnTile& b, auto add_splits) {
  float scores[2][4];
  mma_nt_with<SECOND>(scores, a, 0, [&](int r, int i) { return b.chunks[r][i]; });
  add_splits(scores);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float diagonal = quad_index() % 2 ? scores[r][2 * r + 1] : scores[r][2 * r];
    results[r] = __shfl_sync(FULL_MASK, diagonal, quad_index() / 2, 4);
  }
}

// Two scores in 16 bits, as a word of an operand.
__device__ inline u32 pair(const float* two) { return Pack<T, 2>::from({two[0], two[1]}).words[0]; }

// Accumulates P x staged, for each own token: O += P V, for one.
struct Accumulator {
  static constexpr int CHANNEL_TILES = PADDED_D / D_SPLITS / 8;

  float values[CHANNEL_TILES][4] = {};

  template <int TENSOR, Tf32 MODE = Tf32::ROUNDED, int N>
  __device__ void add(const float (&p)[N][4], const SmemIterator& iterator) {
    u32 offset = iterator.transposed;
    float corrections[CHANNEL_TILES][4] = {};
#pragma unroll
    for (int n = 0; n < N; n += 2, offset = iterator.after(offset, 2)) {
      if constexpr (IS_FLOAT) {
        add_floats<TENSOR, MODE>(corrections, p[n], p[n + 1], offset, iterator.after(offset, 1));
      } else {
        add_16bit<TENSOR>(p[n], p[n + 1], offset + START<TENSOR>);
      }
    }
    add_corrections<MODE>(values, corrections);
  }

  __device__ void multiply(int r, float factor) {
#pragma unroll
    for (auto& four : values) four[2 * r] *= factor, four[2 * r + 1] *= factor;
  }

  // Even where they are NaN.
  __device__ void zero_unless(int r, bool is_kept) {
#pragma unroll
    for (auto& four : values) {
      four[2 * r] = is_kept ? four[2 * r] : 0, four[2 * r + 1] = is_kept ? four[2 * r + 1] : 0;
    }
  }

  // Of own token `r`. All lanes call this, with an offset and a first chunk as in `Channels`.
  template <int DIM>
  __device__ void write(bool exists, char* tensor, u32 offset, u32 chunk, int r) const {
#pragma unroll
    for (int i = 0; i < CHUNKS && i * 4 * Chunk::SIZE < DIM; ++i) {
      Channels<DIM>::write(exists, tensor, offset, chunk, i * QUAD_BYTES, gathered(r, i));
    }
  }

  // The same without rounding, to a row of DIM floats.
  template <int DIM>
  __device__ void write_floats(bool exists, float* row, int d_split, int r) const {
    if constexpr (IS_FLOAT) {
      const u32 chunk = d_split * 4 * CHUNKS + quad_lane();
      write<DIM>(exists, reinterpret_cast<char*>(row), Channels<DIM>::offset_of(chunk), chunk, r);
    } else {
#pragma unroll
      for (int i = 0; 8 * i < DIM; ++i) {
        const int channel = 8 * i + 2 * quad_lane();
        st_global_if(exists & (channel < DIM), row + channel,
                     Pack<float, 2>::from({values[i][2 * r], values[i][2 * r + 1]}));
      }
    }
  }

 private:
  template <int TENSOR>
  __device__ void add_16bit(const float (&x)[4], const float (&y)[4], u32 offset) {
    const u32 a[4] = {pair(x), pair(x + 2), pair(y), pair(y + 2)};
#pragma unroll
    for (int i = 0; 8 * i < USED_CHANNELS<TENSOR>; i += 2) {
      u32 b[4];
      ldmatrix_trans(b, shared_address(shared_memory) + offset + i * 16);
      mma_sync<T>(values[i], a, b[0], b[1]);
      mma_sync<T>(values[i + 1], a, b[2], b[3]);
    }
  }

  template <int TENSOR, Tf32 MODE>
  __device__ void add_floats(float (&corrections)[CHANNEL_TILES][4], const float (&x)[4],
                             const float (&y)[4], u32 first, u32 second) {
    const auto bits = [](float value) { return __float_as_uint(value); };
    const Operand a[2] = {{bits(x[0]), bits(x[2]), bits(x[1]), bits(x[3])},
                          {bits(y[0]), bits(y[2]), bits(y[1]), bits(y[3])}};
#pragma unroll
    for (int i = 0; 8 * i < USED_CHANNELS<TENSOR>; i += 4) {
      Chunk b[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        b[k] =
            staged_chunk(k < 2 ? first : second, START<TENSOR> + k % 2 * 4 * RECORD_BYTES + i * 32);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        add_product<MODE>(values[i + j], corrections[i + j], a,
                          {b[0].words[j], b[1].words[j], b[2].words[j], b[3].words[j]});
      }
    }
  }

  // The 16 adjacent bytes that this lane writes as its chunk i.
  __device__ Chunk gathered(int r, int i) const {
    Chunk chunk;
    u32* words = chunk.words;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      words[j] = IS_FLOAT ? __float_as_uint(values[i / 2 * 4 + j][2 * r + i % 2])
                          : pair(values[4 * i + j] + 2 * r);
    }
    if constexpr (!IS_FLOAT) transpose_in_quad(chunk.words);
    return chunk;
  }
};
