// Batches of matrices in global memory, as every kernel here sees them. A line is a row of A or of
// the result, or a column of B. The operands' lines are `depth` long.
#pragma once
#include <rafters/memory.cuh>
#include <rafters/warp.cuh>

namespace matmul {
using namespace rafters;
using namespace config;

// In elements: from line to line, along a line, and along each batch axis.
struct Strides {
  i64 line, step, batch[AXES];
};

// Its axes come innermost first.
struct Batch {
  i64 sizes[AXES];

  template <class Index>
  __device__ i64 offset(Index matrix, const Strides& strides) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES - 1; ++axis) {
      const Index outer = matrix / Index(sizes[axis]);
      offset += (matrix - outer * Index(sizes[axis])) * strides.batch[axis];
      matrix = outer;
    }
    return offset + matrix * strides.batch[AXES - 1];
  }
};

struct Product {
  i64 rows, columns, depth;
  Batch batch;
  Strides a, b, out;
};

// Which way aligned runs of 16 bytes lie, if any does. Only float32 is read in runs.
enum Runs { NO_RUNS, ALONG_LINES, ACROSS_LINES };

constexpr int PATCH_LINES = 4;

// What one thread reads of an operand: a few neighbouring lines, over LENGTH of their depth.
template <int LENGTH>
struct Patch {
  float values[PATCH_LINES][LENGTH];

  // Zeros stand for what lies past the lines and the depth that are left from `corner`.
  template <int RUNS, class T>
  __device__ void read(const T* corner, const Strides& strides, i64 lines_left, i64 depth_left) {
    if constexpr (RUNS != NO_RUNS) {
      if (lines_left >= PATCH_LINES && depth_left >= LENGTH) {
        return read_runs<RUNS>(corner, strides);
      }
    }
    const int lines = min(lines_left, i64(PATCH_LINES)), depth = min(depth_left, i64(LENGTH));
    const i64 line = RUNS == ACROSS_LINES ? 1 : strides.line;
    const i64 step = RUNS == ALONG_LINES ? 1 : strides.step;
#pragma unroll
    for (int i = 0; i < PATCH_LINES; ++i) {
#pragma unroll
      for (int k = 0; k < LENGTH; ++k) {
        const bool inside = lines_left > 0 && depth_left > 0 && i < lines && k < depth;
        values[i][k] = inside ? load<1>(corner + i * line + k * step)[0] : 0;
      }
    }
  }

 private:
  template <int RUNS>
  __device__ void read_runs(const float* corner, const Strides& strides) {
#pragma unroll
    for (int run = 0; run < LENGTH; ++run) {
      constexpr bool ALONG = RUNS == ALONG_LINES;
      const int i = run / (LENGTH / 4), k = run % (LENGTH / 4) * 4;
      const auto pack = load<4>(corner + (ALONG ? i * strides.line + k : run * strides.step));
#pragma unroll
      for (int j = 0; j < 4; ++j) (ALONG ? values[i][k + j] : values[j][run]) = pack[j];
    }
  }
};

template <class T>
__device__ void store_one(T* target, float value) {
  store(target, Pack<T, 1>::from({value}));
}

// Adds `part` to `total`, and leaves in `part` what the rounding lost (Kahan's summation). The
// next products are summed onto that.
__device__ inline void carry(float& total, float& part) {
  const float sum = total + part;
  part += total - sum;
  total = sum;
}

}  // namespace matmul
