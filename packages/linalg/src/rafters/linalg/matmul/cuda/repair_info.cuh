// What repair.cu is told about a split product. The blocks of wgmma.cu or of fp16x3.cu share one
// `RepairInfo`, which split.cu clears. Those of bf16x6.cu write one each, after that one if they
// stand by.
#pragma once
#include "scaling.cuh"

// Recomputing this many single elements takes about as long as a whole tile of 32 x 32.
constexpr int TILE_WORK = 8;

struct RepairInfo {
  u32 group_weights[WARP];  // see outliers.cuh; the bits of floats, for `atomicMax`
  u32 work;                 // that repairing the result's NaNs will take, in single elements
  u32 peak;                 // the largest weight that a result has by its own magnitude

  // A whole warp calls these.
  __device__ void clear() {
    group_weights[lane_index()] = 0;
    if (lane_index() == 0) work = peak = 0;
  }

  __device__ void add_weights(const RepairInfo& other) {
    atomicMax(group_weights + lane_index(), other.group_weights[lane_index()]);
    if (lane_index() == 0 && other.peak) atomicMax(&peak, other.peak);
  }

  __device__ void copy(const RepairInfo& other) {
    group_weights[lane_index()] = other.group_weights[lane_index()];
    if (lane_index() == 0) work = other.work, peak = other.peak;
  }
};

// Where the `RepairInfo` and the operands' `RowScale`s lie in the scratch memory.
struct ScratchLayout {
  struct Scales {
    i64 offset;
    Strides strides;

    __device__ RowScale* of(char* scratch, const Gemm& gemm, u32 matrix) const {
      return reinterpret_cast<RowScale*>(scratch + offset) + gemm.offset(matrix, strides);
    }
  } rows, columns;
  i64 repair_info_offset;
  i64 takeover_work;  // from which bf16x6.cu computes the whole result again; 0 is never

  __device__ bool is_taken_over(char* scratch) const {
    return takeover_work && repair_info(scratch).work >= takeover_work;
  }

  __device__ RepairInfo& repair_info(char* scratch, u32 number = 0) const {
    return reinterpret_cast<RepairInfo*>(scratch + repair_info_offset)[number];
  }
};
