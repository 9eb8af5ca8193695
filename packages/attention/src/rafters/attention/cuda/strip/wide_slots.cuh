// P and dS on their way from the query pass of wide_values.cu to its key pass.
#pragma once
#include "panel.cuh"

// The bits of one number.
using Slot = conditional_t<IS_FLOAT, u32, unsigned short>;

__device__ inline Slot rounded(float x) { return Pack<T, 1>::from({x}).words[0]; }
__device__ inline float widened(Slot slot) { return Pack<T, 1>{{slot}}[0]; }

using Scores = float[STEP_TILES][4];

// STEP_TILES n-tiles of a box.
struct Step {
  Panel panel;
  int first[3];  // the position of its first token

  __device__ void advance() {
    panel.advance<STEP_TILES>();
    first[IS_SEQUENCE ? COLUMNS : ROWS] += (IS_SEQUENCE ? 8 : 1) * STEP_TILES;
  }

  __device__ bool is_visible(int n, int i) const { return panel.visible[i] >> n & 1; }
};

// Of a query, P is saved and then dS. Each has a slot for every key of its window, row-major.
struct Slots {
  static constexpr int BYTES = SAVED_BYTES / 2;  // of either
  static constexpr int ROW = SIZE[MIDDLE] * SIZE[COLUMNS];

  // One axis's digit of a key's slot.
  template <int A>
  __device__ static int digit(const Axis<A>& axis, int query, int key) {
    return axis.EXISTS ? key - axis.keys(query).first : 0;
  }
};

// The slots of a warp's own queries. They pass through shared memory, so that whole sectors are
// written.
struct OwnSlots : Slots {
  const Strip& strip;
  const Iteration& iter;

  // `use(n, i, slot)`, for each pair that meets.
  __device__ void each(const Step& step, auto use) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int first =
          digit(strip.rows, strip.own_row(iter, r), step.first[ROWS]) * ROW +
          digit(strip.middle, strip.own_middle(), step.first[MIDDLE]) * SIZE[COLUMNS] +
          digit(strip.columns, strip.own_column(r), step.first[COLUMNS] + quad_lane());
      auto* slots = reinterpret_cast<Slot*>(shared_memory + start(r)) + first;
#pragma unroll
      for (int j = 0; j < 2 * STEP_TILES; ++j) {
        const int n = j / 2, c = j % 2;
        if (step.is_visible(n, 2 * r + c))
          use(n, 2 * r + c, slots[n * (IS_SEQUENCE ? 8 : ROW) + 4 * c]);
      }
    }
  }

  // `which` is 0 for P, and 1 for dS.
  __device__ void save(char* saved, int which) const {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 first = strip.own_offset(strip.arguments.saved, iter, r, which * BYTES / 16);
#pragma unroll 2
      for (int i = quad_lane(); i < BYTES / 16; i += 4) {
        st_global_if(strip.exists(iter, r), element<T, 16>(saved, first + i),
                     staged_chunk(start(r), 16 * i));
      }
    }
    __syncwarp();
  }

 private:
  __device__ u32 start(int r) const {
    return strip.arguments.split_d_start + warp_index() * EXCHANGED_TILES * WARP * 16 +
           (quad_index() + 8 * r) * BYTES;
  }
};

// The slots that a warp's own keys have with the queries of their box.
struct HaloSlots : Slots {
  const Strip& strip;
  const Iteration& iter;

  // Pairs that do not meet get 0.
  __device__ void read(Scores& scores, const Step& step, const char* saved, int which) const {
    const Strides& strides = strip.arguments.saved;
    const char* group =
        element<char, 16>(saved, strip.origin(strides, strip.head) + iter.image * strides.batch) +
        which * BYTES;
#pragma unroll
    for (int j = 0; j < 2 * STEP_TILES; ++j) {
      const int n = j / 2, c = j % 2;
      const int column = step.first[COLUMNS] + IS_SEQUENCE * 8 * n + quad_lane() + 4 * c;
      const int offset =
          bytes_to(strip.rows, step.first[ROWS] + n, strip.own_row(iter, 0), ROW) +
          bytes_to(strip.middle, step.first[MIDDLE], strip.own_middle(), SIZE[COLUMNS]) +
          bytes_to(strip.columns, column, strip.own_column(0), 1);
      const T* slot = keep_in_register(reinterpret_cast<const T*>(group + offset));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const T* own = slot + r * (IS_SEQUENCE ? 8 : ROW);
        scores[n][2 * r + c] = step.is_visible(n, 2 * r + c) ? ld_global<1>(own)[0] : 0;
      }
    }
  }

 private:
  // One axis's share of the way to a pair's slot. `slots` lie between two keys along it.
  template <int A>
  __device__ int bytes_to(const Axis<A>& axis, int query, int key, int slots) const {
    if (!axis.EXISTS) return 0;
    return (query + axis.to_grid(query)) * 16 * strip.arguments.saved.position[A] +
           digit(axis, query, key) * slots * sizeof(T);
  }
};
