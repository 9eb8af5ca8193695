// What wgmma.cu tells repair.cu about a split product. split.cu clears it.
#pragma once
#include "halves.cuh"

namespace matmul {

// Summing this many single elements again takes about as long as a whole tile of 32 x 32.
constexpr int TILE_WORK = 8;

struct Verdict {
  u32 largest_of_groups[WARP];  // bits of floats
  u32 work;                     // that the NaNs in the result will take, in single elements
};

// Where the verdict and the lines' scales lie in the scratch memory.
struct Places {
  struct Scales {
    i64 offset;
    Strides strides;

    __device__ const LineScale* of(const char* scratch, const Product& product, u32 matrix) const {
      const auto* all = reinterpret_cast<const LineScale*>(scratch + offset);
      return all + product.batch.offset(matrix, strides);
    }
  } rows, columns;
  i64 verdict_offset;

  __device__ Verdict& verdict(char* scratch) const {
    return *reinterpret_cast<Verdict*>(scratch + verdict_offset);
  }
};

}  // namespace matmul
