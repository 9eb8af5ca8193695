// A batch of matrix products in global memory. A is M x K and the result M x N. B is taken as N x
// K, so that both operands have rows along K, and `mn` indexes a row of either.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/layout.cuh>
#include <rafters/rows/reduce.cuh>

struct Strides {
  i64 row, column, batch[AXES];  // in elements
};

// The axis along which the bias varies. It is the same for all matrices.
enum { NO_BIAS, BIAS_BY_COLUMN, BIAS_BY_ROW };

struct Gemm {
  i64 m, n, k, last_k, batch[AXES];  // batch axes come innermost first
  Strides a, b, out;
  i64 bias_stride;

  __device__ i64 offset(u32 matrix, const Strides& strides) const {
    return batch_offset(matrix, batch, strides.batch);
  }

  // With SPLITS_K, the first batch axis goes through the splits of K, and the last may be shorter.
  __device__ i64 k_of(u32 matrix) const {
    return SPLITS_K && (matrix + 1) % u32(batch[0]) == 0 ? last_k : k;
  }

  // The number that a matrix would have if K were not split.
  __device__ u32 unsplit(u32 matrix) const { return SPLITS_K ? matrix / u32(batch[0]) : matrix; }

  template <class Sum, class T>
  __device__ Sum biased(Sum sum, const T* bias, i64 row, i64 column) const {
    if constexpr (BIAS_AXIS == NO_BIAS) return sum;
    const i64 index = (BIAS_AXIS == BIAS_BY_ROW ? row : column) * bias_stride;
    return sum + Pack<T, 1>{reinterpret_cast<const BitsOf<T>*>(bias)[index]}[0];
  }
};

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// Ordered as the magnitudes are, but zero is last.
__device__ inline u32 magnitude_key(float x) { return __float_as_uint(x) * 2 - 1; }

// The axis along which a float32 operand can be read in aligned packs of 16 bytes, if there is one.
enum Layout { STRIDED, K_MAJOR, MN_MAJOR };

constexpr int FRAGMENT_MN = 4;

// What one thread reads of an operand: FRAGMENT_MN neighbouring rows, over FRAGMENT_K columns.
template <int FRAGMENT_K>
struct Fragment {
  float values[FRAGMENT_MN][FRAGMENT_K];

  // Reads from `start`. What lies beyond the rows and the columns that are left reads as zero.
  template <int LAYOUT, class T>
  __device__ void read(const T* start, const Strides& strides, i64 mn_left, i64 k_left) {
    if constexpr (LAYOUT != STRIDED) {
      if (mn_left >= FRAGMENT_MN && k_left >= FRAGMENT_K) {
        return read_packs<LAYOUT>([&](int mn, int k) {
          return ld_global<4>(start +
                              (LAYOUT == K_MAJOR ? mn * strides.row + k : k * strides.column));
        });
      }
    }
    const int rows = min(mn_left, i64(FRAGMENT_MN)), columns = min(k_left, i64(FRAGMENT_K));
    const i64 row_stride = LAYOUT == MN_MAJOR ? 1 : strides.row;
    const i64 column_stride = LAYOUT == K_MAJOR ? 1 : strides.column;
#pragma unroll
    for (int i = 0; i < FRAGMENT_MN; ++i) {
#pragma unroll
      for (int k = 0; k < FRAGMENT_K; ++k) {
        const bool inside = mn_left > 0 && k_left > 0 && i < rows && k < columns;
        values[i][k] = inside ? ld_global<1>(start + i * row_stride + k * column_stride)[0] : 0;
      }
    }
  }

  // `pack_at(mn, k)` gives the 4 values from there on.
  template <int LAYOUT, class PackAt>
  __device__ void read_packs(PackAt pack_at) {
#pragma unroll
    for (int p = 0; p < FRAGMENT_K; ++p) {
      constexpr bool IS_K_MAJOR = LAYOUT == K_MAJOR;
      const int i = p / (FRAGMENT_K / 4), k = p % (FRAGMENT_K / 4) * 4;
      const auto pack = IS_K_MAJOR ? pack_at(i, k) : pack_at(0, p);
#pragma unroll
      for (int j = 0; j < 4; ++j) (IS_K_MAJOR ? values[i][k + j] : values[j][p]) = pack[j];
    }
  }
};

template <class T>
__device__ void store_one(T* target, float value) {
  st_global(target, Pack<T, 1>::from({value}));
}

// Kahan's summation: adds `part` to `sum`, and leaves the rounding error in `part`, onto which the
// next products are accumulated.
__device__ inline void kahan_add(float& sum, float& part) {
  const float new_sum = sum + part;
  part += sum - new_sum;
  sum = new_sum;
}
