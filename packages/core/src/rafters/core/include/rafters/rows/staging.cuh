// Copies a tile of rows between global and shared memory in 16-byte packs, at any alignment, so
// that threads can then take its elements in any order.
//
// A tile consists of runs, which are contiguous in global memory: single rows, or several that
// follow each other or interleave. In shared memory a run keeps its offset from a 16-byte boundary,
// and takes an odd number of packs, which spreads the runs over the banks.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>

namespace rafters {

struct Staging {
  u32 run_rows;
  u32 packs;  // that a run can touch

  __device__ u32 shared_packs(u32 rows) const {
    return (rows + run_rows - 1) / run_rows * (packs | 1);
  }
};

// `offset(row)` is where a row of the tile begins in `data`. All threads of the block take part.
template <class T, class Offset>
class StagedTile {
 public:
  __device__ StagedTile(const T* data, Offset offset, void* smem, Staging staging, u32 rows,
                        u32 columns)
      : data_(const_cast<T*>(data)),
        offset_(offset),
        smem_(static_cast<T*>(smem)),
        staging_(staging),
        run_rows_(SmallDivisor::of(staging.run_rows)),
        runs_(run_rows_.divide(rows + staging.run_rows - 1)),
        length_(min(rows, staging.run_rows) * columns) {}

  // A row's first column in shared memory. Its columns have the stride that they have in `data`.
  __device__ T* row(u32 index) const {
    const u32 run = run_rows_.divide(index);
    return in_shared(run) + u32(offset_(index) - offset_(run * staging_.run_rows));
  }

  // `cp_async_wait<0>` and a barrier must follow.
  __device__ void load() const {
    for_each([](T* global, T* shared) { cp_async<PACK>(shared_address(shared), global); },
             [](T* global, T* shared) { *shared = *global; });
    cp_async_commit();
  }

  // A barrier must come first.
  __device__ void store() const {
    for_each(
        [](T* global, T* shared) { st_global(global, *reinterpret_cast<Pack<T, PACK>*>(shared)); },
        [](T* global, T* shared) { *global = *shared; });
  }

 private:
  static constexpr u32 PACK = 16 / sizeof(T);
  T* data_;
  Offset offset_;
  T* smem_;
  Staging staging_;
  SmallDivisor run_rows_;
  u32 runs_, length_;

  __device__ T* in_global(u32 run) const { return data_ + offset_(run * staging_.run_rows); }
  __device__ u32 phase(u32 run) const { return u32(u64(in_global(run))) / sizeof(T) % PACK; }
  __device__ T* in_shared(u32 run) const {
    return smem_ + (run * (staging_.packs | 1) * PACK + phase(run));
  }

  template <class CopyPack, class CopyElement>
  __device__ void for_each(CopyPack copy_pack, CopyElement copy_element) const {
    const auto packs = SmallDivisor::of(staging_.packs);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < runs_ * staging_.packs; i += blockDim.x) {
      const u32 run = packs.divide(i);
      const int first = (i - run * staging_.packs) * PACK - phase(run);
      if (first >= 0 && first + PACK <= length_)
        copy_pack(in_global(run) + first, in_shared(run) + first);
    }
    if (staging_.packs * PACK == length_) return;
    // The elements before a run's first whole pack and after its last.
#pragma unroll 1
    for (u32 i = threadIdx.x; i < runs_ * 2 * PACK; i += blockDim.x) {
      const u32 run = i / (2 * PACK), head = min(-phase(run) % PACK, length_);
      u32 element = i % (2 * PACK);
      if (element >= head) element += (length_ - head) / PACK * PACK;
      if (element < length_) copy_element(in_global(run) + element, in_shared(run) + element);
    }
  }
};

}  // namespace rafters
