// What wgmma.cu tells repair.cu about a split product. split.cu clears it.
#pragma once
#include "scaling.cuh"

// Recomputing this many single elements takes about as long as a whole tile of 32 x 32.
constexpr int TILE_WORK = 8;

struct RepairInfo {
  u32 group_weights[WARP];  // see outliers.cuh; the bits of floats, for `atomicMax`
  u32 work;                 // that repairing the result's NaNs will take, in single elements
};

// Where the `RepairInfo` and the operands' `RowScale`s lie in the scratch memory.
struct ScratchLayout {
  struct Scales {
    i64 offset;
    Strides strides;

    __device__ const RowScale* of(const char* scratch, const Gemm& gemm, u32 matrix) const {
      const auto* all = reinterpret_cast<const RowScale*>(scratch + offset);
      return all + gemm.offset(matrix, strides);
    }
  } rows, columns;
  i64 repair_info_offset;

  __device__ RepairInfo& repair_info(char* scratch) const {
    return *reinterpret_cast<RepairInfo*>(scratch + repair_info_offset);
  }
};
