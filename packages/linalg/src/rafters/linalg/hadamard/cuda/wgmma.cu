// A rotation of 16-bit values with a large base, on Hopper's tensor cores. Bound by memory, and
// from an order of about 250 by those cores.
//
// A tile is seen as ORDER rows of COLUMNS: its segments side by side. It is `wgmma`'s B, in shared
// memory. The base is A: each warpgroup keeps the signs of its rows in registers, a bit each, and
// expands them as it goes. The butterflies then run along the accumulator's rows.
//
// Blocks are persistent. While they multiply one tile, the next waits in registers.
#include <rafters/ptx/wgmma.cuh>

#include "butterflies.cuh"
#include "epilogue.cuh"

constexpr int COLUMNS = SEGMENTS << BITS, STEPS = (ORDER + 15) / 16, WORDS = (STEPS + 3) / 4;
constexpr int WARPGROUPS = THREADS / WARPGROUP, M_TILES = (ORDER + 63) / 64;
constexpr int OWN_TILES = (M_TILES + WARPGROUPS - 1) / WARPGROUPS;
constexpr int BOX_BYTES = STEPS * 16 * SWIZZLE_BYTES, BUFFER_BYTES = COLUMNS / 64 * BOX_BYTES;

using Packs = Round<7>;  // a task is 16 bytes
using Acc = Accumulator<COLUMNS>;

// A thread's first row in its m-tile number `own`.
__device__ inline u32 first_row(int own) {
  return (own * THREADS + threadIdx.x) / WARP * 16 + lane_index() / 4;
}

// A thread's fragments of 64 rows of the base. Bits 31 - i and 15 - i of a word are the signs of
// the pair in register i % 4 of a step.
struct SignBits {
  u32 words[WORDS];

  __device__ void read(const Base* base, u32 row) {
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
      words[w] = 0;
#pragma unroll
      for (int n = 0; n < 32 && 4 * w + n / 8 < STEPS; ++n) {
        const int i = n / 2;
        const u32 column = 64 * w + i / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
        constexpr u32 LAST = ORDER - 1, ROW_STRIDE = BASE_STRIDES[0], STRIDE = BASE_STRIDES[1];
        const u64 offset =
            u64(min(row + i % 2 * 8, LAST)) * ROW_STRIDE + u64(min(column, LAST)) * STRIDE;
        words[w] |= u32(as_float(base[offset]) < 0) << 15 + n % 2 * 16 - i;
      }
    }
  }

  // `magnitudes` is a pair of the entries' magnitude. The compiler must not know that `zero` is the
  // same in each call, or it would expand the base only once, and spill it.
  __device__ void multiply(Acc& acc, u32 buffer, u32 magnitudes, u32 zero) {
    const SmemDescriptor<true, BOX_BYTES> b(buffer);
#pragma unroll
    for (int w = 0; w < WORDS; ++w) {
      u32 a[4][4];
      words[w] ^= zero;
#pragma unroll
      for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = words[w] << i & SIGN_BITS | magnitudes;
      wgmma_fence();
#pragma unroll
      for (int step = 4 * w; step < 4 * w + 4 && step < STEPS; ++step) {
        wgmma<Source>(acc, a[step % 4], b.k_step(step), step > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
    }
    acc.fence_operands();
  }
};

struct Prefetched {
  static constexpr u32 STRIDE = 8 * THREADS, ITERS = (SEGMENT + STRIDE - 1) / STRIDE;
  Packed<Source, 8> packs[SEGMENTS][ITERS];

  // Calls `visit` with each of this thread's packs, its segment, and its offset from the first.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < SEGMENTS * ITERS; ++n) {
      const u32 offset = n % ITERS * STRIDE;
      if (8 * threadIdx.x + offset < SEGMENT) visit(packs[n / ITERS][n % ITERS], n / ITERS, offset);
    }
  }

  __device__ static Location first(const Tile& tile, u32 segment) {
    return {tile, segment * SEGMENT + 8 * threadIdx.x};
  }

  __device__ void load(const Tile& tile) {
    for_each([&](Packed<Source, 8>& pack, u32 segment, u32 offset) {
      pack = load_slots<Packs>(first(tile, segment), offset);
    });
  }

  __device__ void put(const Tile& tile, char* buffer) {
    for_each([&](Packed<Source, 8>& pack, u32 segment, u32 offset) {
      if constexpr (SIGNS_FIRST) apply_signs<Packs>(pack, first(tile, segment), offset);
      const u32 row = 8 * threadIdx.x >> BITS,
                column = (segment << BITS) + 8 * threadIdx.x % (1 << BITS);
      char* target = buffer + column / 64 * BOX_BYTES + swizzled(row, column % 64 / 8);
      *reinterpret_cast<Pack<Source, 8>*>(target + (offset >> BITS) * SWIZZLE_BYTES) =
          pack.get<8>(0);
    });
    fence_proxy_async();
  }
};

// A thread holds pairs of columns, 8 apart. After their stages its quad trades pairs, so that each
// thread has 8 neighbours for the two stages that are left.
__device__ inline void finish_rows(const Tile& tile, Acc& acc, u32 row) {
  constexpr u32 BELOW = 2;  // the bit of a value's number that selects its row
  butterflies<Round<Acc::SIZE - 1>, (1 << BITS) / 2 - 1 - BELOW>(acc.values);
#pragma unroll
  for (int n = 0; n < COLUMNS / 16; ++n) {
    const int below = n % 2, first = n / 2 * 32;
    float values[8];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        words[j] = __float_as_uint(acc[first / 2 + 4 * j + 2 * below + odd]);
      transpose_in_quad(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[2 * j + odd] = __uint_as_float(words[j]);
    }
    butterflies<Packs, 6>(values);
    const u32 own_row = row + 8 * below, column = first % (1 << BITS) + threadIdx.x % 4 * 8;
    const u32 origin = (first >> BITS) * SEGMENT + (min(own_row, ORDER - 1u) << BITS) + column;
    Epilogue<Packs, 1>(tile).take(0, values, origin, own_row < ORDER);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    hadamard_wgmma(const __grid_constant__ Tensors tensors,
                   const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(SWIZZLE_ALIGNMENT) char buffers[][BUFFER_BYTES];
  __builtin_assume(threadIdx.x < THREADS);
  const u64 tiles = (arguments.segments + SEGMENTS - 1) / SEGMENTS;
  const auto later = [&](const Tile& tile) {
    return Tile{tensors, arguments, tile.number + gridDim.x};
  };
  const u32 warpgroup = warp_uniform(threadIdx.x / WARPGROUP);
  Tile tile{tensors, arguments, blockIdx.x};

  // The rows beyond the base stay zero.
  constexpr int PADDING = (16 * STEPS - ORDER) * SWIZZLE_BYTES / 16;
  for (int box = 1; box <= 2 * COLUMNS / 64 && int(threadIdx.x) < PADDING; ++box) {
    reinterpret_cast<uint4*>(*buffers + box * BOX_BYTES)[-1 - int(threadIdx.x)] = {};
  }
  pdl_wait();
  Prefetched prefetched;
  prefetched.load(tile);
  SignBits base[OWN_TILES];
#pragma unroll
  for (int own = 0; own < OWN_TILES; ++own) base[own].read(tensors.base, first_row(own));
  prefetched.put(tile, buffers[0]);
  if (later(tile).number < tiles) prefetched.load(later(tile));

  for (u32 buffer = 0; tile.number < tiles; tile.number += gridDim.x, buffer ^= 1) {
    __syncthreads();
    const u32 magnitudes = Pack<Source, 2>::filled(arguments.pre_scale).words[0];
#pragma unroll
    for (int own = 0; own < OWN_TILES; ++own) {
      if (own > 0 && own * WARPGROUPS + warpgroup >= M_TILES) break;
      Acc acc;
      base[own].multiply(acc, shared_address(buffers[buffer]), magnitudes, tile.number >> 62);
      if (const Tile next = later(tile); own == 0 && next.number < tiles) {
        prefetched.put(next, buffers[buffer ^ 1]);
        if (later(next).number < tiles) prefetched.load(later(next));
      }
      finish_rows(tile, acc, first_row(own));
    }
  }
}
