// Softmax of long rows in any layout: transposed, channels-last, or along a strided axis. A block
// copies a box of the inputs to shared memory as it lies, reduces its rows there, and then reads it
// again in the output's order, which transposes it for free.
//
// Rows longer than a box are shared by `splits` blocks. Those exchange their partials within a
// cluster, or in a cooperative launch through zeroed global memory. Where even that is too little,
// a block has several boxes, and reads all but one twice. Bound by memory, which idles while blocks
// that wait for each other all reduce; and for 16-bit types by instructions too.
#include "box.cuh"
#include "row_merge.cuh"

constexpr u32 SECTOR_BYTES = 32;

// A thread takes every `parts`-th column of a row. Neighbouring threads take `side` neighbouring
// rows, then the next part, and then further rows.
struct Place {
  u32 row, part;
  const SmallDivisor& parts;

  __device__ explicit Place(const Mapping& mapping) : parts(mapping.parts) {
    const u32 line = mapping.side.divide(threadIdx.x), slot = parts.divide(line);
    part = line - slot * parts.value, row = threadIdx.x + (slot - line) * mapping.side.value;
  }

  __device__ u32 count(const Box& box) const {
    return parts.divide(box.extents[COLUMNS] + parts.value - 1 - part);
  }
};

// Walks along a thread's columns of one row in shared memory.
class Reader {
 public:
  __device__ Reader(const Box& box, Box::RowIndex row, u32 column, u32 step) {
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      addresses[t] = box.shared_address(t, row, column);
      steps[t] = step * box.layout(t).shared_strides[COLUMNS];
    }
  }

  __device__ Pack<In, 1> next(int t) {
    const auto pack = Slice::with_sign(Box::read(addresses[t]));
    addresses[t] += steps[t];
    return pack;
  }

  // Of the next `count` columns, PACKS at most.
  __device__ Fragment fragment(u32 count) {
    Fragment result;
#pragma unroll
    for (int i = 0; i < INPUTS * PACKS; ++i) {
      result.packs[i / PACKS][i % PACKS] =
          i % PACKS < count ? next(i / PACKS) : Slice::padding<1>();
    }
    return result;
  }

 private:
  u32 addresses[INPUTS], steps[INPUTS];
};

__device__ Partial reduce(const Arguments& args, const Box& box, const Place& place, Partial own) {
  const Box::RowIndex row = box.row_index(place.row);
  Reader reader(box, row, place.part, place.parts.value);
  const auto add = [&](u32 count) {
    const Partial next = Softmax(args.scale, reader.fragment(count)).reduce(own.row_max);
    own = {next.row_max, own.rescaled_sum(args.scale, next.row_max) + next.row_sum};
  };
  u32 count = box.has(row) ? place.count(box) : 0;
#pragma unroll 1
  for (; count >= PACKS; count -= PACKS) add(PACKS);
  if (count) add(count);
  return own;
}

// A slot of `side * parts` threads writes `side` rows. With ALIGNS those are one run of the output.
// The slot then begins at the sector before it, so that after one step all stores fill sectors.
__device__ void write(const Tensors& tensors, const Arguments& args, const Box& box,
                      const Partial* merged) {
  const Mapping& mapping = args.own.writing;
  const u32 side = mapping.side.value, parts = mapping.parts.value, at_once = args.own.rows_at_once;
  const u32 slot = mapping.parts.divide(mapping.side.divide(threadIdx.x));
  const u32 lane = threadIdx.x - slot * side * parts;
  const i64 step = parts * args.strides[OUTPUT].column;
  if (slot * side >= at_once) return;
#pragma unroll 1
  for (u32 first_row = slot * side; first_row < args.own.rows; first_row += at_once) {
    u32 position = lane;
    if constexpr (ALIGNS) {
      const Out* run = tensors.output + box.offset(OUTPUT, box.row_index(first_row));
      position += side * parts - u64(run) % SECTOR_BYTES / sizeof(Out);
    }
    u32 column = mapping.side.divide(position);
    const u32 i = first_row + position - column * side;
    const Box::RowIndex row = box.row_index(i);
    if (!box.has(row)) continue;
    const Epilogue epilogue(merged[i]);
    const bool has_head = ALIGNS && column >= parts;
    if (has_head) column -= parts;
    Reader reader(box, row, column, parts);
    Out* target = tensors.output + box.offset(OUTPUT, row, column);
    const auto store = [&](Pack<Out, 1> result) {
      st_global(target, result);
      target = keep_in_register(target + step);
    };
    const auto write_one = [&] {
      const float x = reader.next(0)[0], y = BACKWARD ? reader.next(INPUTS - 1)[0] : x;
      store(Pack<Out, 1>::filled(epilogue(args.scale, x, y)));
    };
    u32 count = mapping.parts.divide(box.extents[COLUMNS] + parts - 1 - column);
    if (has_head && count) write_one(), --count;
#pragma unroll 1
    for (; count >= PACKS; count -= PACKS) {
      const Fragment x = reader.fragment(PACKS);
      const auto result = [&](int j) { return epilogue(args.scale, x(0, j), x(INPUTS - 1, j)); };
#pragma unroll
      for (int j = 0; j < PACKS; j += 2) {
        const float results[] = {result(j), result(j + 1)};
        const auto pair = Pack<Out, 2>::from(results);  // one conversion for both
        store(pair.element(0)), store(pair.element(1));
      }
    }
#pragma unroll 1
    for (; count; --count) write_one();
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    softmax_box(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  const Place reducing(args.own.reducing);
  const RowMerge merge(args.scale, args.own.rows, reducing.parts.value);
  const u32 first_group = blockIdx.x / args.splits, split = blockIdx.x % args.splits;
  const u32 boxes = args.own.boxes, first = split * boxes;
  Box box(tensors, args);
  pdl_wait();

#pragma unroll 1
  for (u32 group = first_group; group < args.own.groups; group += args.own.at_once) {
    box.move_to_group(group);
    Partial::Running running;
    Partial own = {Partial::LOWEST, 0.f};
#pragma unroll 1
    for (u32 i = 1; i <= boxes; ++i) {
      box.load(first + i - 1);
      own = reduce(args, box, reducing, own);
      if (i % 4 == 0 || i == boxes) running.add(args.scale, own), own.row_sum = 0;
    }
    merge.over_block(reducing.row, reducing.part, running.result());
    if constexpr (CLUSTERED) {
      merge.over_cluster(args.splits);
    } else if (args.splits > 1) {
      u64* words = tensors.partials + u64(group) * (args.splits + 1) * args.own.rows;
      merge.over_splits(words, split, args.splits, args.own.merged_rows);
    }
    // The second read goes backward, to find more of its boxes in L2.
#pragma unroll 1
    for (u32 i = boxes; i--;) {
      if (i + 1 < boxes) box.load(first + i);
      write(tensors, args, box, merge.merged());
    }
  }
  if constexpr (CLUSTERED) cluster_wait();
}
