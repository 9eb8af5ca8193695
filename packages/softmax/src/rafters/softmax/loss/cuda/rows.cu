// Cross-entropy, log-probabilities and their gradient, on rows of any width and alignment.
//
// The FORWARD reads a row once, and each thread keeps a running maximum and sums (the online
// softmax). The BACKWARD reads it again and writes the gradient. A launch that does both HOLDS_ROW
// in registers if it can. An ignored row is not read. Bound by memory, or with CAPPED by `tanhf`.
//
// LANES lanes of a warp take a SHORT row. A longer one goes to `splits` blocks, which take its
// chunks in turn. In a FORWARD those form a cluster.
#include "row.cuh"

using Offsets = RowOffsets<2, UNIT_STRIDE>;
using Slice = RowSlice<T, 1, Offsets, PACK, PACKS, LANES, RAGGED, LINE, VECTORIZED, 1, false>;

// A thread's part of a row.
struct Columns {
  const Tensors& tensors;
  const Arguments& args;
  const Row& row;
  const u32 split, thread;
  Slice::Fragment x;  // the last that it has loaded

  // Calls `use(slice, first_column)` for each of its chunks.
  __device__ void each_slice(auto use) const {
    Offsets offsets(args, row.index);
    offsets.offsets[OUT] += args.misalignment;  // a slice takes offset 0 to be aligned
#pragma unroll 1
    for (i64 first = i64(split) * args.chunk; first < args.classes;
         first += args.splits * args.chunk) {
      use(Slice(offsets.from(first), min(args.classes - first, i64(args.chunk)), thread), first);
      if (HOLDS_ROW) break;
    }
  }

  __device__ float weight(const Slice& slice, i64 first, int i) const {
    return SMOOTHS && slice.has(i) ? class_weight(first + slice.column(i), tensors, args) : 0;
  }

  __device__ Partial reduce() {
    Partial running;
    each_slice([&](const Slice& slice, i64 first) {
      x = slice.load({tensors.logits});
      running.raise_max(fmaxf(running.row_max, capped(x.max(), args)), args.scale);
      // Short chains of additions round less than a long one, and overlap.
      Partial chains[2] = {{running.row_max}, {running.row_max}};
#pragma unroll
      for (int i = 0; i < Slice::ELEMENTS; ++i) {
        if ((CAPPED || SMOOTHS) && !slice.has(i)) continue;  // else padding, as -inf, adds nothing
        chains[i % 2].add(capped(x(0, i), args), weight(slice, first, i), args.scale);
      }
      chains[0].add(chains[1]), running.add(chains[0]);
    });
    return running;
  }

  __device__ void write_gradient() {
    T* out = tensors.out - args.misalignment;
    if (!row.is_counted) {
      return each_slice(
          [&](const Slice& slice, i64) { slice.store(out, [](int) { return 0.f; }); });
    }
    const Coefficients c = row.coefficients();
    each_slice([&](const Slice& slice, i64 first) {
      if (HOLDS_ROW) x.make_opaque();
      if (!HOLDS_ROW) x = slice.load({tensors.logits});
      const int target = min(u64(row.target_column - first), u64(args.chunk));
      slice.store(out, [&](int i) {
        const bool is_target = slice.column(i) == target;
        return c.gradient(x(0, i), row.row_max, is_target, weight(slice, first, i), args);
      });
    });
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    loss_rows(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  const WarpPartials warps;
  const u32 split = SHORT ? 0 : blockIdx.x % args.splits;
  const u32 thread = SHORT ? threadIdx.x % LANES : threadIdx.x;
  const i64 index = SHORT ? i64(blockIdx.x) * (blockDim.x / LANES) + threadIdx.x / LANES
                          : blockIdx.x / args.splits;
  const bool exists = !SHORT || index < args.rows;
  pdl_wait();
  Row row = {tensors, args, exists ? index : 0};
  Columns columns = {tensors, args, row, split, thread};
  if constexpr (FORWARD) {
    const bool is_first = exists && split == 0 && thread == 0;
    if (is_first) row.fetch_target_logit();
    Partial partial = exists && row.is_counted ? columns.reduce() : Partial();
    partial.warp_reduce(args.scale);
    row.set(SHORT ? partial : warps.merged(partial, args.scale));
    if (is_first) row.store_results();
  } else {
    row.load_statistics();
  }
  if (BACKWARD && exists) columns.write_gradient();
}
