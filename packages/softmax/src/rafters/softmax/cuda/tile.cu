// Softmax of short rows in any layout: transposed, channels-last, or too odd for aligned accesses.
// A block holds a tile of `tile_rows` rows in registers. Neighbouring threads have neighbouring
// rows, and `row_threads` of them share each row's columns in turn. That is coalesced for a tensor
// whose rows lie side by side. Any other (bit t of STAGED) passes through shared memory, which
// transposes it. Bound by memory, or by instructions for 16-bit types.
#include <rafters/rows/staging.cuh>

struct TileArguments {
  u32 tile_rows, row_threads;
  u32 merge_packs;  // the shared memory of `RowMerge`
  Staging staging[BACKWARD ? 3 : 2];
};
#define OWN_ARGUMENTS TileArguments
#include "row_merge.cuh"

// The block's partials, then the tensors that are staged. The output replaces the inputs.
extern __shared__ uint4 smem[];

// A thread's place in its block. It has REPEATS rows, `side` apart; only one if it shares them.
struct Place {
  u32 side, row, part;

  __device__ explicit Place(const Arguments& args)
      : side(args.own.tile_rows / REPEATS), part(threadIdx.x / side) {
    row = threadIdx.x - part * side;
  }
};

class Tile {
 public:
  __device__ Tile(const Tensors& tensors, const Arguments& args, const Place& place)
      : tensors_(tensors),
        args_(args),
        place_(place),
        first_row_(blockIdx.x * args.own.tile_rows),
        rows_(min(u32(args.rows) - first_row_, args.own.tile_rows)),
        columns_(args.width) {}

  __device__ void load(Fragment (&fragments)[REPEATS]) const {
    if constexpr (STAGED % (1 << INPUTS)) {
#pragma unroll
      for (int t = 0; t < INPUTS; ++t) {
        if (STAGED >> t & 1) staged(tensors_.inputs[t], t).load();
      }
    }
    read<false>(fragments);
    if constexpr (STAGED % (1 << INPUTS)) {
      cp_async_wait<0>();
      __syncthreads();
      read<true>(fragments);
    }
  }

  // `result(r, j)` is that of this thread's row r and column j.
  template <class Result>
  __device__ void write(Result result) const {
    constexpr bool IS_STAGED = STAGED >> OUTPUT & 1;
    if (IS_STAGED) __syncthreads();
    for_each_element<IS_STAGED>(
        tensors_.output, OUTPUT, [&](int r, int j, bool holds, Out* target) {
          const auto pack = Pack<Out, 1>::filled(result(r, j));
          if (!holds) return;
          IS_STAGED ? void(*reinterpret_cast<BitsOf<Out>*>(target) = pack.words[0])
                    : st_global(target, pack);
        });
    if constexpr (IS_STAGED) {
      __syncthreads();
      staged(tensors_.output, OUTPUT).store();
    }
  }

 private:
  const Tensors& tensors_;
  const Arguments& args_;
  const Place& place_;
  u32 first_row_;
  u32 rows_, columns_;

  __device__ i64 offset(int t, u32 row) const {
    return batch_offset(first_row_ + row, args_.sizes, args_.strides[t].batch);
  }

  __device__ i64 column_stride(int t) const {
    return UNIT_STRIDE >> t & 1 ? 1 : args_.strides[t].column;
  }

  template <class T>
  __device__ auto staged(const T* data, int t) const {
    u32 packs = args_.own.merge_packs;
    if (t == 1 && BACKWARD && STAGED & 1)
      packs += args_.own.staging[0].shared_packs(args_.own.tile_rows);
    const auto offset_of = [this, t](u32 row) { return offset(t, row); };
    return StagedTile(data, offset_of, smem + packs, args_.own.staging[t], rows_, columns_);
  }

  template <bool IN_SHARED, class T, class Access>
  __device__ void for_each_element(T* data, int t, Access access) const {
    const u32 parts = REPEATS > 1 ? 1 : args_.own.row_threads, part = REPEATS > 1 ? 0 : place_.part;
#pragma unroll
    for (int r = 0; r < REPEATS; ++r) {
      const u32 row = place_.row + r * place_.side;
      const u32 count = row < rows_ && place_.part < parts
                            ? SmallDivisor::of(parts).divide(columns_ + parts - 1 - part)
                            : 0;
      const u32 held = keep_in_register(u32((1ull << count) - 1));
      const u32 shared_step = parts * u32(column_stride(t));
      T* element = IN_SHARED ? staged(data, t).row(row) + part * u32(column_stride(t))
                             : data + offset(t, row) + part * column_stride(t);
#pragma unroll
      for (int j = 0; j < PACKS; ++j) {
        access(r, j, held >> j & 1, IN_SHARED ? element + j * shared_step : element);
        if (!IN_SHARED) element = keep_in_register(element + parts * column_stride(t));
      }
    }
  }

  template <bool IN_SHARED>
  __device__ void read(Fragment (&fragments)[REPEATS]) const {
#pragma unroll
    for (int t = 0; t < INPUTS; ++t) {
      if (bool(STAGED >> t & 1) != IN_SHARED) continue;
      for_each_element<IN_SHARED>(
          tensors_.inputs[t], t, [&](int r, int j, bool holds, const In* source) {
            auto& pack = fragments[r].packs[t][j] = Slice::padding<1>();
            if (!holds) return;
            pack = Slice::with_sign(IN_SHARED
                                        ? Pack<In, 1>{*reinterpret_cast<const BitsOf<In>*>(source)}
                                        : ld_global<1>(source));
          });
    }
  }
};

// Rows that belong to one thread each.
__device__ inline void softmax_of_short_rows(const Tile& tile, const Scale& scale) {
  Fragment fragments[REPEATS];
  float results[REPEATS][PACKS];
  tile.load(fragments);
#pragma unroll
  for (int r = 0; r < REPEATS; ++r) {
    Softmax softmax(scale, fragments[r]);
    const auto result = softmax.results(softmax.reduce());
#pragma unroll
    for (int j = 0; j < PACKS; ++j) results[r][j] = result(j);
  }
  tile.write([&](int r, int j) { return results[r][j]; });
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    softmax_tile(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  const Place place(args);
  const Tile tile(tensors, args, place);
  pdl_wait();
  if constexpr (REPEATS > 1) return softmax_of_short_rows(tile, args.scale);

  Fragment fragments[REPEATS];
  tile.load(fragments);
  Softmax softmax(args.scale, fragments[0]);
  Partial row = softmax.reduce();
  if (args.own.row_threads > 1) {
    const RowMerge merge(args.scale, args.own.tile_rows, args.own.row_threads);
    merge.over_block(place.row, place.part, row);
    row = merge.merged()[place.row];
  }
  tile.write([result = softmax.results(row)](int, int j) { return result(j); });
}
