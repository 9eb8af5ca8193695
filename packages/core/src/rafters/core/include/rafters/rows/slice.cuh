// One thread's slice of a row of any alignment, and vectorized loads and stores of it.
//
// A row is cut into packs that are aligned in the output tensor. The columns before the first whole
// pack and after the last are the row's edge, and go to the first threads, one each:
//
//   columns   h h h | . . . . | . . . . | . . . . | t t
//              edge    pack 0    pack 1    pack 2   edge
#pragma once
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/layout.cuh>

namespace rafters {

template <class T,         // of the inputs
          int INPUTS,      // tensors read; the output follows them in Row
          class Row,       // a RowOffsets
          int PACK,        // columns per access
          int PACKS,       // packs per thread
          int LANES,       // lanes of a warp that work on one row
          bool RAGGED,     // the width is no multiple of PACK, so rows have edges
          int LINE,        // a ragged row's accesses begin on a multiple of this many packs
          u32 VECTORIZED,  // bit t: the packs of input t are contiguous and aligned too
          int SIGN,        // 1, -1 or 0, which multiplies each value as it is loaded
          bool PAD_ZERO>   // elements beyond the row read as 0, not as -inf
class RowSlice {
 public:
  static constexpr int BODY = PACK * PACKS, ELEMENTS = BODY + RAGGED;
  static_assert(!RAGGED || LANES >= 2 * (PACK - 1), "each edge column needs a lane");

  // The slice's values, in registers.
  struct Fragment {
    Pack<T, PACK> packs[INPUTS][PACKS];
    Pack<T, 1> edges[INPUTS];

    __device__ float operator()(int input, int element) const {
      return element < BODY ? packs[input][element / PACK][element % PACK] : edges[input][0];
    }

    // Over input 0. Ignores NaN, and is at least -FLOAT_MAX so that -inf minus it is -inf.
    __device__ float max() const {
      Pack<T, PACK> pack_max = packs[0][0];
#pragma unroll
      for (int j = 1; j < PACKS; ++j) pack_max = pack_max.max(packs[0][j]);
      float result = RAGGED ? fmaxf(edges[0][0], -FLOAT_MAX) : -FLOAT_MAX;
#pragma unroll
      for (int i = 0; i < PACK; ++i) result = fmaxf(result, pack_max[i]);
      return result;
    }

    __device__ void make_opaque() {
#pragma unroll
      for (int j = 0; j < INPUTS * PACKS; ++j) packs[j / PACKS][j % PACKS].make_opaque();
    }
  };

  template <int N>
  __device__ static Pack<T, N> padding() {
    return Pack<T, N>::filled(PAD_ZERO ? 0.f : -infinity());
  }

  template <int N>
  __device__ static Pack<T, N> with_sign(const Pack<T, N>& pack) {
    if (SIGN == 1) return pack;
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = pack[i] * SIGN;
    return Pack<T, N>::from(values);
  }

  // Each warp takes a run of consecutive packs from the row's next `width` columns. `thread` counts
  // through all blocks that share the row.
  __device__ RowSlice(const Row& row, int width, u32 thread)
      : row_(row),
        first_(thread / LANES * (LANES * PACKS) + thread % LANES),
        count_(u32(width) / PACK) {
    if constexpr (RAGGED) {
      const u32 start = u32(row.offsets[INPUTS]);
      head_ = min(int(-start % PACK), width);
      count_ = u32(width - head_) / PACK;
      edge_ = first_ < head_ ? first_ : first_ + count_ * PACK;
      if (first_ >= LANES || edge_ >= width) edge_ = -1;
      // Idle the first lanes, so that each warp's accesses begin on a cache line.
      first_ -= (start + head_) / PACK % LINE;
    }
  }

  // Whether an element is a column of the row, and not padding; and if so, which.
  __device__ bool has(int element) const {
    return element < BODY ? holds(element / PACK) : edge_ >= 0;
  }

  __device__ int column(int element) const {
    if (element >= BODY) return edge_;
    return head_ + (first_ + element / PACK * LANES) * PACK + element % PACK;
  }

  __device__ Fragment load(const T* const (&inputs)[INPUTS]) const {
    const T* sources[INPUTS];
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) sources[t] = first_pack(inputs[t], t);
    Fragment fragment;
    read_packs(fragment, [&](int t, int j) {
      const T* source = sources[t] + pack_offset(t, j);
      return VECTORIZED >> t & 1 ? ld_global<PACK>(source)
                                 : ld_global_strided<PACK>(source, row_.strides[t]);
    });
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      fragment.edges[t] = padding<1>();
      if (RAGGED && edge_ >= 0) {
        fragment.edges[t] = with_sign(ld_global<1>(inputs[t] + row_.offset(t, edge_)));
      }
    }
    return fragment;
  }

  // Starts to copy the slice to shared memory with `cp.async`. The slice must have no edge column.
  __device__ void copy_to_shared(const T* const (&inputs)[INPUTS], Pack<T, PACK>* smem) const {
    const u32 target = keep_in_register(shared_address(smem + smem_index(0, 0)));
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      const T* source = first_pack(inputs[t], t);
#pragma unroll
      for (int j = 0; j < PACKS; ++j) {
        const u32 address = target + (t * PACKS + j) * WARP * sizeof(*smem);
        if (holds(j)) cp_async<PACK>(address, source + pack_offset(t, j));
      }
    }
  }

  // Reads that copy, after `cp_async_wait`.
  __device__ Fragment load_shared(const Pack<T, PACK>* smem) const {
    Fragment fragment;
    read_packs(fragment, [&](int t, int j) { return smem[smem_index(t, j)]; });
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) fragment.edges[t] = padding<1>();
    return fragment;
  }

  // Writes `result(element)` for each element of the slice that is a column of the row.
  template <class Out, class Result>
  __device__ void store(Out* output, Result result) const {
    Out* target = first_pack(output, INPUTS);
#pragma unroll
    for (int j = 0; j < PACKS; ++j) {
      float values[PACK];
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[i] = result(j * PACK + i);
      const auto pack = Pack<Out, PACK>::from(values);
      if (holds(j)) st_global(target + pack_offset(INPUTS, j), pack);
    }
    if (RAGGED && edge_ >= 0) {
      const auto pack = Pack<Out, 1>::filled(result(ELEMENTS - 1));
      st_global(output + row_.offset(INPUTS, edge_), pack);
    }
  }

 private:
  Row row_;
  int first_, count_;         // this thread's first pack, and the whole packs of the row
  int head_ = 0, edge_ = -1;  // the columns before pack 0, and this thread's edge column if any

  __device__ bool holds(int j) const {
    return first_ + j * LANES < count_ && (j || !RAGGED || first_ >= 0);
  }

  template <class U>
  __device__ U* first_pack(U* data, int t) const {
    return keep_in_register(data + row_.offset(t, head_ + first_ * PACK));
  }

  __device__ i64 pack_offset(int t, int j) const { return j * LANES * PACK * row_.strides[t]; }

  __device__ static int smem_index(int t, int j) {
    return ((warp_index() * INPUTS + t) * PACKS + j) * WARP + lane_index();
  }

  template <class Read>
  __device__ void read_packs(Fragment& fragment, Read read) const {
#pragma unroll
    for (int j = 0; j < PACKS; ++j) {
#pragma unroll
      for (int t = 0; t < INPUTS; ++t) {
        fragment.packs[t][j] = padding<PACK>();
        if (holds(j)) fragment.packs[t][j] = with_sign(read(t, j));
      }
    }
  }
};

}  // namespace rafters
