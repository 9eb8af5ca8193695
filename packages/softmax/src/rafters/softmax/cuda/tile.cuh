// A thread's share of a row, and the registers that hold it.
//
// A row is cut into packs of PACK columns, aligned in the output. The columns before the first
// whole pack and after the last are its edge, and go to the first threads, one each:
//
//   columns   h h h | . . . . | . . . . | . . . . | t t
//              edge    pack 0    pack 1    pack 2   edge
//
// Settings:
//   PACK     columns per access
//   PACKS    packs per thread
//   LANES    lanes of a warp that work on one row
//   LINE     a ragged row's accesses begin on a multiple of this many packs
//   RAGGED   the width is no multiple of PACK, so rows have edges
//   SIGN     the scale's sign, applied as the forward loads. The rest sees a positive scale.
#pragma once
#include <rafters/memory.cuh>
#include <rafters/warp.cuh>

#include "layout.cuh"

constexpr int BODY = PACK * PACKS;
constexpr int ELEMENTS = BODY + RAGGED;

static_assert(!RAGGED || LANES >= 2 * (PACK - 1), "each edge column needs a lane");

// What adds nothing to a row's sum.
template <int N>
__device__ Pack<In, N> padding() {
  return Pack<In, N>::filled(BACKWARD ? 0.f : -infinity());
}

template <int N>
__device__ Pack<In, N> with_sign(const Pack<In, N>& pack) {
  if (SIGN == 1) return pack;
  float values[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = pack[i] * SIGN;
  return Pack<In, N>::from(values);
}

struct Tile {
  Pack<In, PACK> packs[INPUTS][PACKS];
  Pack<In, 1> edges[INPUTS];

  __device__ float operator()(int input, int element) const {
    return element < BODY ? packs[input][element / PACK][element % PACK] : edges[input][0];
  }

  // Of the first input. Ignores NaN, and is at least -FLOAT_MAX so that -inf minus it is -inf.
  __device__ float max() const {
    Pack<In, PACK> largest = packs[0][0];
#pragma unroll
    for (int j = 1; j < PACKS; ++j) largest = largest.max(packs[0][j]);
    float result = RAGGED ? fmaxf(edges[0][0], -FLOAT_MAX) : -FLOAT_MAX;
#pragma unroll
    for (int i = 0; i < PACK; ++i) result = fmaxf(result, largest[i]);
    return result;
  }

  __device__ void forget() {
#pragma unroll
    for (int j = 0; j < INPUTS * PACKS; ++j) packs[j / PACKS][j % PACKS].forget();
  }
};

class Share {
 public:
  // Of the row's next `width` columns, each warp takes a run of consecutive packs. `thread` counts
  // through all blocks of the row.
  __device__ Share(const Tensors& tensors, const Row& row, int width, u32 thread)
      : tensors_(tensors),
        row_(row),
        first_(thread / LANES * (LANES * PACKS) + thread % LANES),
        count_(u32(width) / PACK) {
    if constexpr (RAGGED) {
      const u32 start = u32(row.offsets[OUTPUT]);
      head_ = min(int(-start % PACK), width);
      count_ = u32(width - head_) / PACK;
      edge_ = first_ < head_ ? first_ : first_ + count_ * PACK;
      if (first_ >= LANES || edge_ >= width) edge_ = -1;
      // Idle the first lanes, so that each warp's accesses begin on a cache line.
      first_ -= (start + head_) / PACK % LINE;
    }
  }

  __device__ Tile load() const {
    const In* sources[INPUTS];
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) sources[t] = origin(tensors_.inputs[t], t);
    Tile tile;
    fill(tile, [&](int input, int j) {
      const In* source = sources[input] + offset(input, j);
      return is_dense(input) ? rafters::load<PACK>(source)
                             : gather<PACK>(source, row_.steps[input]);
    });
    load_edges(tile);
    return tile;
  }

  // Starts to copy the tile to shared memory, where it takes no register. It must have no edge.
  template <class Slot>
  __device__ void stage(Slot* slots) const {
    const u32 target = pinned(shared_address(slots + slot(0, 0)));
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) {
      const auto* source = origin(tensors_.inputs[input], input);
#pragma unroll
      for (int j = 0; j < PACKS; ++j) {
        const u32 address = target + (input * PACKS + j) * WARP * sizeof(Slot);
        if (holds(j)) copy_async<Slot::SIZE>(address, source + offset(input, j));
      }
    }
  }

  // After `await_copies()`.
  __device__ Tile staged(const Pack<In, PACK>* slots) const {
    Tile tile;
    fill(tile, [&](int input, int j) { return slots[slot(input, j)]; });
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) tile.edges[input] = padding<1>();
    return tile;
  }

  // Writes `result(element)` for each element of the tile that is a column of the row.
  template <class Result>
  __device__ void store(Result result) const {
    Out* target = origin(tensors_.output, OUTPUT);
#pragma unroll
    for (int j = 0; j < PACKS; ++j) {
      float values[PACK];
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[i] = result(j * PACK + i);
      const auto pack = Pack<Out, PACK>::from(values);
      if (holds(j)) rafters::store(target + offset(OUTPUT, j), pack);
    }
    if (RAGGED && edge_ >= 0) {
      const auto pack = Pack<Out, 1>::filled(result(ELEMENTS - 1));
      rafters::store(tensors_.output + row_.offset(OUTPUT, edge_), pack);
    }
  }

 private:
  __device__ bool holds(int j) const {
    return first_ + j * LANES < count_ && (j || !RAGGED || first_ >= 0);
  }

  // Where this thread's first pack would be.
  template <class T>
  __device__ T* origin(T* data, int tensor) const {
    return pinned(data + row_.offset(tensor, head_ + first_ * PACK));
  }

  // From there to its pack j.
  __device__ i64 offset(int tensor, int j) const { return j * LANES * PACK * row_.steps[tensor]; }

  __device__ static int slot(int input, int j) {
    return ((warp_index() * INPUTS + input) * PACKS + j) * WARP + lane_index();
  }

  template <class Fetch>
  __device__ void fill(Tile& tile, Fetch fetch) const {
#pragma unroll
    for (int j = 0; j < PACKS; ++j) {
#pragma unroll
      for (int input = 0; input < INPUTS; ++input) {
        tile.packs[input][j] = padding<PACK>();
        if (holds(j)) tile.packs[input][j] = with_sign(fetch(input, j));
      }
    }
  }

  __device__ void load_edges(Tile& tile) const {
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) {
      tile.edges[input] = padding<1>();
      if (RAGGED && edge_ >= 0) {
        const In* source = tensors_.inputs[input] + row_.offset(input, edge_);
        tile.edges[input] = with_sign(rafters::load<1>(source));
      }
    }
  }

  Tensors tensors_;
  Row row_;
  int first_, count_;  // its first pack, and the packs of the row
  int head_ = 0;
  int edge_ = -1;  // this thread's edge column
};
