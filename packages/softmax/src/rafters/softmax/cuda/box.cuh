// A box of each input in shared memory: some columns, of some rows along the first two batch axes.
//
// It consists of runs that are contiguous in global memory, and is copied in aligned 16-byte packs.
// The runs' pitch in shared memory equals their stride modulo 16 bytes. So at any alignment, an
// element's address in shared memory is linear in its coordinates.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>

enum { COLUMNS, AXIS_0, AXIS_1, DIMS };

// Dimensions of the box that one index can step through: the sum of coordinates times `weights`.
struct Level {
  i64 stride;  // in bytes, as is the pitch
  u32 pitch, weights[DIMS];
};

struct BoxLayout {
  Level levels[3];                   // a run's elements, the runs, and stacks of runs
  i64 span;                          // in elements, from the whole input's first to past its last
  u32 shared_strides[DIMS], start;   // in bytes
  SmallDivisor runs_at_once, lanes;  // that the threads copy, and the threads for each
};

struct Mapping {
  SmallDivisor side, parts;  // see `Place`
};

struct BoxArguments {
  BoxLayout layouts[BACKWARD ? 2 : 1];
  SmallDivisor sides[2];  // a box's along the batch axes
  u32 rows;               // their product
  u32 counts[2];          // of boxes along those axes
  u32 groups, at_once;    // of rows that share their boxes: all, and those in the grid
  u32 boxes;              // of a block, in each group
  u32 merged_rows;        // see `over_splits`
  Mapping reducing, writing;
  u32 rows_at_once;  // that the threads write
};
#define OWN_ARGUMENTS BoxArguments
#include "arguments.cuh"

class Box {
 public:
  struct RowIndex {
    u32 along[2];
  };

  u32 extents[DIMS];

  __device__ Box(const Tensors& tensors, const Arguments& args) : tensors(tensors), args(args) {}

  __device__ void move_to_group(u32 group) {
    u32 first_row = 0, rows = 1;
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const u32 outer = axis == 1 && AXES == 2 ? 0 : group / args.own.counts[axis];
      const u32 first = (group - outer * args.own.counts[axis]) * args.own.sides[axis].value;
      extents[AXIS_0 + axis] = min(u32(args.sizes[axis]) - first, args.own.sides[axis].value);
      first_row += first * rows, rows *= args.sizes[axis], group = outer;
    }
    first_row += group * rows;
#pragma unroll
    for (int t = 0; t <= INPUTS; ++t) {
      offsets[t] = batch_offset(first_row, args.sizes, args.strides[t].batch);
    }
  }

  __device__ const BoxLayout& layout(int t) const { return args.own.layouts[t]; }

  __device__ RowIndex row_index(u32 row) const {
    const u32 outer = args.own.sides[0].divide(row);
    return {row - outer * args.own.sides[0].value, outer};
  }

  __device__ bool has(RowIndex row) const {
    return row.along[0] < extents[AXIS_0] && row.along[1] < extents[AXIS_1];
  }

  // In tensor t.
  __device__ i64 offset(int t, RowIndex row = {}, u32 column = 0) const {
    const auto& strides = args.strides[t];
    return offsets[t] + (first_column + column) * strides.column + row.along[0] * strides.batch[0] +
           row.along[1] * strides.batch[1];
  }

  __device__ u32 shared_address(int t, RowIndex row, u32 column) const {
    const u32* strides = layout(t).shared_strides;
    return origins[t] + column * strides[COLUMNS] + row.along[0] * strides[AXIS_0] +
           row.along[1] * strides[AXIS_1];
  }

  __device__ static Pack<In, 1> read(u32 address) {
    return {*static_cast<const BitsOf<In>*>(__cvta_shared_to_generic(address))};
  }

  // Copies number `index` along the rows, which may lie beyond them. All threads call it.
  __device__ void load(u32 index) {
    first_column = min(index * args.chunk, u32(args.width));
    extents[COLUMNS] = min(u32(args.width) - first_column, args.chunk);
    __syncthreads();
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) copy(t);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
  }

 private:
  const Tensors& tensors;
  const Arguments& args;
  u32 first_column, origins[INPUTS];
  i64 offsets[INPUTS + 1];

  __device__ u32 count(const Level& level) const {
    u32 result = 1;
#pragma unroll
    for (int d = 0; d < DIMS; ++d) result += (extents[d] - 1) * level.weights[d];
    return result;
  }

  __device__ static void copy_elements(u32 target, const char* source, int bytes) {
#pragma unroll 1
    for (int i = 0; i < bytes; i += sizeof(In)) {
      *static_cast<BitsOf<In>*>(__cvta_shared_to_generic(target + i)) =
          ld_global<1>(reinterpret_cast<const In*>(source + i)).words[0];
    }
  }

  // Packs reach beyond a run on both sides, but never beyond the input's last element.
  __device__ void copy(int t) {
    extern __shared__ uint4 smem[];
    const BoxLayout& box = layout(t);
    const Level &runs = box.levels[1], &stacks = box.levels[2];
    u64 source = u64(tensors.inputs[t] + offset(t));
    u32 target = origins[t] = rafters::shared_address(smem) + box.start + u32(source) % 16;
    const int bytes = count(box.levels[0]) * sizeof(In);
    const u32 first_run = box.lanes.divide(threadIdx.x), all_runs = count(runs);
    if (first_run >= min(box.runs_at_once.value, all_runs) || !extents[COLUMNS]) return;
    source += first_run * runs.stride, target += first_run * runs.pitch;
    // A thread's runs are a multiple of 8 apart, so they are all aligned alike, and only the last
    // can reach the input's end.
    const u32 own_runs = box.runs_at_once.divide(all_runs - first_run - 1) + 1;
    const i64 stride = box.runs_at_once.value * runs.stride;
    const u32 pitch = box.runs_at_once.value * runs.pitch;
    const u32 lane = threadIdx.x - first_run * box.lanes.value;
    const u64 end = u64(tensors.inputs[t] + box.span) - (own_runs - 1) * stride;
#pragma unroll 1
    for (u32 n = count(stacks); n; --n, source += stacks.stride, target += stacks.pitch) {
      const int room = min(end - source, u64(bytes + 16));  // from the start of the last own run
#pragma unroll 1
      for (int first = 16 * lane - target % 16; first < bytes; first += 16 * box.lanes.value) {
        const char* pack = reinterpret_cast<const char*>(source) + first;
        const u32 whole = own_runs - (first + 16 > room);
#pragma unroll 4
        for (u32 i = 0; i < whole; ++i, pack = keep_in_register(pack + stride)) {
          cp_async<4>(target + first + i * pitch, reinterpret_cast<const u32*>(pack));
        }
        if (whole < own_runs) copy_elements(target + first + whole * pitch, pack, room - first);
      }
    }
  }
};
