// The product with the base, the small dense Hadamard matrix of a width that is no power of two. It
// comes first and on the tensor cores, or else last and on the CUDA cores.
#pragma once
#include "butterflies.cuh"
#include "global.cuh"
#include "shared.cuh"

__device__ inline const Base* base_at(const Base* base, u32 row, u32 column) {
  constexpr i64 ROW_STRIDE = BASE_STRIDES[0], COLUMN_STRIDE = BASE_STRIDES[1];
  return base + (row * ROW_STRIDE + column * COLUMN_STRIDE);
}

// A first round that multiplies by the base with `mma.sync`. A segment is seen as ORDER rows, and
// lane t of a quad holds rows t, t + 4, ..., before the product and after it.
template <u32 REGISTERS, int COUNT = ORDER / 4>
struct TensorBase : Round<REGISTERS, COUNT> {
  using R = Round<REGISTERS, COUNT>;
  static constexpr int STEPS = (ORDER + 15) / 16, OUTPUT_TILES = (ORDER + 7) / 8;
  static constexpr int FRAGMENTS = STEPS * OUTPUT_TILES;

  struct Input {
    Packed<Source, R::SLOTS> rows[COUNT];
  };

  __device__ static uint2* fragments() { return reinterpret_cast<uint2*>(memory + PART / 4); }

  __device__ static u32 origin(int iter) {
    const u32 task = R::task(iter), across = deposit_bits<~REGISTERS>(task / 4);
    return (across >> BITS) * SEGMENT + (task % 4 << BITS) + across % (1 << BITS);
  }

  // Writes the base to shared memory as B fragments. Columns beyond it are zero, and rows beyond it
  // are never stored. A barrier must follow.
  __device__ static void prepare(const Base* base, float factor) {
    constexpr int WARPS = THREADS / WARP, ITERS = (FRAGMENTS + WARPS - 1) / WARPS;
    const u32 t = threadIdx.x % 4, g = lane_index() / 4;
#pragma unroll 8
    for (int iter = 0; iter < ITERS; ++iter) {
      const u32 fragment = min(iter * WARPS + warp_index(), FRAGMENTS - 1);
      const u32 row = min(fragment / STEPS * 8 + g % 2 * 4 + g / 2, ORDER - 1u);
      const u32 first = fragment % STEPS * 16 + t;
      const Base* entry = base_at(base, row, first);
      float entries[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const bool exists = j < COUNT % 4 || COUNT % 4 == 0 || first < (STEPS - 1) * 16;
        entries[j] = exists ? as_float(*base_at(entry, 0, 4 * j)) : 0;
      }
#pragma unroll
      for (float& each : entries) each *= factor;
      const auto packed = Packed<Source, 4>::from(entries);
      if (iter * WARPS + warp_index() < FRAGMENTS) {
        fragments()[fragment * WARP + lane_index()] = {packed.words[0], packed.words[1]};
      }
    }
  }

  __device__ static Input load(const Tile& tile, int iter) {
    const Location location(tile, origin(iter));
    Input input;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) input.rows[i] = load_slots<R>(location, 4 * i << BITS);
    return input;
  }

  __device__ static void sign(Input& input, const Tile& tile, int iter) {
    const Location location(tile, origin(iter));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) apply_signs<R>(input.rows[i], location, 4 * i << BITS);
  }

  __device__ static void run(const Input& input, int iter) {
    // A word holds two columns of a row, and an A fragment needs two rows of a column.
    u32 a[STEPS][R::SLOTS / 2][4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += 2) {
#pragma unroll
      for (int word = 0; word < R::SLOTS / 2; ++word) {
        const u32 upper = i < COUNT ? input.rows[i].words[word] : 0;
        const u32 lower = i + 1 < COUNT ? input.rows[i + 1].words[word] : 0;
        a[i / 4][word][i % 4] = __byte_perm(upper, lower, 0x5410);
        a[i / 4][word][i % 4 + 1] = __byte_perm(upper, lower, 0x7632);
      }
    }

    const SharedSlots slots(origin(iter));
#pragma unroll(OUTPUT_TILES <= 5 ? OUTPUT_TILES : 2)
    for (int output = 0; output < OUTPUT_TILES; ++output) {
      float d[R::SLOTS / 2][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const uint2 b = fragments()[(output * STEPS + step) * WARP + lane_index()];
#pragma unroll
        for (int word = 0; word < R::SLOTS / 2; ++word) {
          mma_sync<Source>(d[word], a[step][word], b.x, b.y);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = 2 * output + half;
        if (i < COUNT) {
          float values[R::SLOTS];
#pragma unroll
          for (int slot = 0; slot < R::SLOTS; ++slot) {
            values[slot] = d[slot / 2][slot % 2 * 2 + half];
          }
          butterflies<R, REGISTERS>(values);
          if (R::has_task(iter)) slots.store<R>(values, 4 * i << BITS);
        }
      }
    }
  }
};

// A last round that multiplies by the base in float32. A thread computes COUNT neighbouring rows.
template <u32 REGISTERS, int COUNT = OUTPUTS>
struct PlainBase : Round<REGISTERS, COUNT> {
  using R = Round<REGISTERS, COUNT>;
  static constexpr int CHUNK = ORDER <= 64 ? ORDER : 32;  // summed apart, to bound the rounding

  __device__ static u32 origin(int iter) {
    const u32 across = R::origin(iter);
    return (across >> BITS) * (COUNT << BITS) + across % (1 << BITS);
  }

  __device__ static void run(float (&values)[COUNT][R::SLOTS], const Base* base, int iter) {
    const u32 row = (origin(iter) >> BITS) % ORDER;
    const SharedSlots slots(origin(iter) - (row << BITS));
#pragma unroll 1
    for (u32 first = 0; first < ORDER; first += CHUNK) {
      float sums[COUNT][R::SLOTS] = {};
#pragma unroll 4
      for (u32 column = first; column < min_of<u32>(first + CHUNK, ORDER); ++column) {
        float terms[R::SLOTS];
        slots.load<R>(terms, column << BITS);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          const float entry = as_float(*base_at(base_at(base, row, column), i, 0));
#pragma unroll
          for (int slot = 0; slot < R::SLOTS; ++slot) sums[i][slot] += entry * terms[slot];
        }
      }
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
#pragma unroll
        for (int slot = 0; slot < R::SLOTS; ++slot) {
          values[i][slot] = first ? values[i][slot] + sums[i][slot] : sums[i][slot];
        }
      }
    }
  }
};
