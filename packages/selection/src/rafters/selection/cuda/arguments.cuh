// The parameters of every top-k kernel, and one row's addressing. launch.py fills them, and
// describes the settings.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/keys.cuh>
#include <rafters/rows/layout.cuh>

using Keys = OrderedKeys<Score, LARGEST>;

constexpr int PACK = STRIDE == 1 ? 16 / sizeof(Score) : 1;  // scores in a load

enum { ANY_ORDER, BY_COLUMN, BY_SCORE };
enum { SCORES, STARTS, ENDS, PAGES, RESULTS, TENSORS };

struct Tensors {
  const Score* scores;
  const char* bounds[2];
  const int* pages;
  void* indices;
  Score* values;
};

struct Arguments {
  RowStrides<AXES> strides[TENSORS];
  u32 sizes[AXES];  // of the batch axes
  u32 rows, width, k;
  u32 bound_bytes[2];  // of a start and of an end; 0 if there are none
  u32 relative;        // ends and results count from the row's start
  u32 page_size;       // 0 without a table
  u32 capacity;        // entries that shared memory has room for
};

__device__ inline i64 score_stride(const Arguments& args) {
  return STRIDE ? STRIDE : args.strides[SCORES].column;
}

struct Row {
  const Tensors& tensors;
  const Arguments& args;
  u32 index;
  u32 begin = 0, end = 0;  // its window of columns; empty for a row past the last

  __device__ Row(const Tensors& tensors, const Arguments& args, u32 index)
      : tensors(tensors), args(args), index(index) {
    if (!exists()) return;
    end = args.width;
    if constexpr (!VALUES) {
      const i64 first = bound(STARTS, 0), last = bound(ENDS, args.width);
      begin = clamped(first);
      end = max(begin, min(clamped(last) + origin(), args.width));
    }
  }

  __device__ bool exists() const { return index < args.rows; }
  __device__ u32 length() const { return end - begin; }

  __device__ const Score* score(u32 column) const {
    return tensors.scores + offset(SCORES) + column * score_stride(args);
  }

  // The columns of the window before its first aligned pack.
  __device__ u32 unaligned_head() const {
    return min(u32(-u64(score(begin)) / sizeof(Score) % PACK), length());
  }

  // Writes result number `slot`. Unless the `key` is invertible, the value is read again.
  __device__ void write(u32 slot, u32 column, u32 key = Keys::ZERO) const {
    const i64 target = offset(RESULTS) + slot * args.strides[RESULTS].column;
    if constexpr (VALUES) {
      Pack<Score, 1> value = {Keys::to_bits(key)};
      if (!Keys::is_invertible(key)) value = ld_global<1>(score(column));
      st_global(tensors.values + target, value);
      static_cast<i64*>(tensors.indices)[target] = column;
    } else {
      static_cast<int*>(tensors.indices)[target] = paged(column - origin());
    }
  }

  // Whether the window is no longer than k, and so is the result whatever its scores.
  __device__ bool selects_all() const { return ORDER != BY_SCORE && length() <= args.k; }

  __device__ void write_all(u32 thread, u32 threads) const {
    if (!exists()) return;
#pragma unroll 1
    for (u32 slot = thread; slot < args.k; slot += threads) {
      if (VALUES || slot < length()) {
        write(slot, begin + slot);
      } else {
        static_cast<int*>(tensors.indices)[offset(RESULTS) + slot * args.strides[RESULTS].column] =
            -1;
      }
    }
  }

 private:
  __device__ i64 offset(int tensor) const {
    return batch_offset(index, args.sizes, args.strides[tensor].batch);
  }

  __device__ i64 bound(int tensor, i64 otherwise) const {
    const u32 bytes = args.bound_bytes[tensor - STARTS];
    if (!bytes) return otherwise;
    const char* address = tensors.bounds[tensor - STARTS] + offset(tensor) * bytes;
    return bytes == 4 ? *reinterpret_cast<const int*>(address)
                      : *reinterpret_cast<const i64*>(address);
  }

  __device__ u32 clamped(i64 column) const { return min(max(column, 0ll), i64(args.width)); }
  __device__ u32 origin() const { return args.relative ? begin : 0; }

  // Maps a column through the page table, if there is one.
  __device__ u32 paged(u32 column) const {
    if (!args.page_size) return column;
    const u32 page = column / args.page_size;
    const u32 mapped = __ldg(tensors.pages + offset(PAGES) + page * args.strides[PAGES].column);
    return column + (mapped - page) * args.page_size;
  }
};
