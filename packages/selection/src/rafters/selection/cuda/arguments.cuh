// The parameters of every top-k kernel, and one row's addressing. launch.py fills them, and
// describes the settings.
#pragma once
#include <rafters/ptx/math.cuh>
#include <rafters/ptx/memory.cuh>
#include <rafters/rows/keys.cuh>
#include <rafters/rows/layout.cuh>
#include <rafters/rows/staging.cuh>

using Keys = OrderedKeys<Score, LARGEST>;

constexpr int PACK = STRIDE == 1 ? 16 / sizeof(Score) : 1;  // scores in a load

enum { ANY_ORDER, BY_COLUMN, BY_SCORE };
enum { SCORES, PAGES, RESULTS, STARTS, ENDS, TABLE_ROWS, OFFSETS, TENSORS };
constexpr int PER_ROW = TENSORS - STARTS;  // tensors that hold an integer for each row

struct Tensors {
  const Score* scores;
  const int* pages;
  void* indices;
  Score* values;
  const char* per_row[PER_ROW];
  u64 *lists, *winners, *exchange;  // radix.cu's scratch memory
};

struct Arguments {
  RowStrides<AXES> strides[TENSORS];
  i64 table_stride;  // between the page tables that TABLE_ROWS picks from
  u32 sizes[AXES];   // of the batch axes
  u32 rows, width, k;
  u32 per_row_bytes[PER_ROW];  // of an integer; 0 if the call lacks that tensor
  u32 relative, lengths;       // whether the results, and the ends, count from the window's start
  u32 page_size;               // 0 without a table
  u32 reach;                   // the columns that a table covers
  u32 tables;
  Staging staging;
  u32 capacity;   // the entries that a list of candidates has room for
  u32 splits;     // the blocks that share a row
  u32 tile_rows;  // the rows that share a block
  u32 use_maxima, expects_few, is_dense, sigmas, sort_offset;  // radix.cu's
};

__device__ inline i64 score_stride(const Arguments& args) {
  return STRIDE ? STRIDE : args.strides[SCORES].column;
}

// For the places of a sample.
__device__ inline u32 hash(u32 x) {
  x *= 0x9e3779b1u;
  return (x ^ x >> 15) * 0x85ebca6bu;
}

struct Row {
  const Tensors& tensors;
  const Arguments& args;
  u32 index;
  u32 begin = 0, end = 0;  // its window of columns; empty for a row past the last

  __device__ Row(const Tensors& tensors, const Arguments& args, u32 index, bool is_guess = false)
      : tensors(tensors), args(args), index(index) {
    read_window(is_guess);
  }

  // A guess may be made before `pdl_wait`, as it stays within the row. This must follow the wait.
  __device__ bool confirm_guess() {
    const u32 guessed_begin = begin, guessed_end = end;
    read_window(true);
    return begin == guessed_begin && end == guessed_end;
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

  // Writes result number `slot`. Only `topk` reads `value`.
  __device__ void write(u32 slot, u32 column, Pack<Score, 1> value) const {
    if constexpr (VALUES) {
      st_global(tensors.values + target(slot), value);
      static_cast<i64*>(tensors.indices)[target(slot)] = column;
    } else {
      static_cast<int*>(tensors.indices)[target(slot)] = paged(column - origin()) + added;
    }
  }

  // Unless the `key` is invertible, the value is read again.
  __device__ void write(u32 slot, u32 column, u32 key = Keys::ZERO) const {
    Pack<Score, 1> value = {Keys::to_bits(key)};
    if (VALUES && !Keys::is_invertible(key)) value = ld_global<1>(score(column));
    write(slot, column, value);
  }

  // For a slot that a short window leaves over.
  __device__ void write_none(u32 slot) const {
    static_cast<int*>(tensors.indices)[target(slot)] = -1;
  }

  // Whether the window is no longer than k, and so is the result whatever its scores.
  __device__ bool selects_all() const { return ORDER != BY_SCORE && length() <= args.k; }

  __device__ void write_all(u32 thread, u32 threads) const {
    if (!exists()) return;
#pragma unroll 1
    for (u32 slot = thread; slot < args.k; slot += threads) {
      VALUES || slot < length() ? write(slot, begin + slot) : write_none(slot);
    }
  }

 private:
  i64 table = 0;  // which page table it uses
  u32 added = 0;  // to its results

  __device__ i64 offset(int tensor) const {
    return batch_offset(index, args.sizes, args.strides[tensor].batch);
  }

  __device__ i64 target(u32 slot) const {
    return offset(RESULTS) + slot * args.strides[RESULTS].column;
  }

  __device__ void read_window(bool bypass_l1) {
    if (!exists()) return;
    end = args.width;
    if constexpr (!VALUES) {
      const i64 first = integer(STARTS, 0, bypass_l1), last = integer(ENDS, args.width, bypass_l1);
      begin = clamped(first);
      end = min(clamped(last) + (args.lengths ? begin : 0), args.width);
      end = max(begin, min(end, origin() + args.reach));
      if constexpr (MAPPED) {
        table = integer(TABLE_ROWS, 0, bypass_l1), added = integer(OFFSETS, 0, bypass_l1);
        if (args.per_row_bytes[TABLE_ROWS - STARTS] && u64(table) >= args.tables) end = begin;
      }
    }
  }

  // Around a guess, L1 could hold a stale line.
  __device__ i64 integer(int tensor, i64 otherwise, bool bypass_l1) const {
    const u32 bytes = args.per_row_bytes[tensor - STARTS];
    if (!bytes) return otherwise;
    const char* address = tensors.per_row[tensor - STARTS] + offset(tensor) * bytes;
    const int* narrow = reinterpret_cast<const int*>(address);
    const i64* wide = reinterpret_cast<const i64*>(address);
    if (bypass_l1) return bytes == 4 ? __ldcg(narrow) : __ldcg(wide);
    return bytes == 4 ? *narrow : *wide;
  }

  __device__ u32 clamped(i64 column) const { return min(max(column, 0ll), i64(args.width)); }
  __device__ u32 origin() const { return args.relative ? begin : 0; }

  // Maps a column through the page table, if there is one.
  __device__ u32 paged(u32 column) const {
    if (!args.page_size) return column;
    const u32 page = column / args.page_size;
    const int* pages = tensors.pages + offset(PAGES) + table * args.table_stride;
    const u32 mapped = __ldg(pages + page * args.strides[PAGES].column);
    return column + (mapped - page) * args.page_size;
  }
};
