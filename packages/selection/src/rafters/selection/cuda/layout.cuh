// The kernels' arguments, and where a row lies in each tensor. `plan.py` packs them.
//
// Settings:
//   VALUES   the call is `topk`: values and 64-bit indices, without windows or pages
//   ORDER    of a row's results
//   AXES     how many batch axes are left once neighbours are merged
//   STRIDE   between a row's scores; 0 if it is only known at run time
#pragma once
#include <rafters/memory.cuh>

#include "keys.cuh"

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
  struct {
    i64 column, batch[AXES];
  } strides[TENSORS];
  u32 sizes[AXES];  // innermost first
  u32 rows, width, k;
  u32 bound_bytes[2];  // of a start and of an end; 0 if there are none
  u32 relative;        // ends and results count from the row's start
  u32 page_size;       // 0 without a table
  u32 capacity;        // see stream.cu
};

__device__ inline i64 score_stride(const Arguments& args) {
  return STRIDE ? STRIDE : args.strides[SCORES].column;
}

struct Row {
  const Tensors& tensors;
  const Arguments& args;
  u32 number;
  u32 begin = 0, end = 0;  // its window, which is empty for a row past the last

  __device__ Row(const Tensors& tensors, const Arguments& args, u32 number)
      : tensors(tensors), args(args), number(number) {
    if (!exists()) return;
    end = args.width;
    if constexpr (!VALUES) {
      const i64 first = bound(STARTS, 0), last = bound(ENDS, args.width);
      begin = clamped(first);
      end = max(begin, min(clamped(last) + origin(), args.width));
    }
  }

  __device__ bool exists() const { return number < args.rows; }
  __device__ u32 length() const { return end - begin; }

  __device__ const Score* score(u32 column) const {
    return tensors.scores + offset(SCORES) + column * score_stride(args);
  }

  // The columns of the window before its first aligned pack.
  __device__ u32 unaligned_head() const {
    return min(u32(-u64(score(begin)) / sizeof(Score) % PACK), length());
  }

  // Without a decodable `key`, the value is read again.
  __device__ void write(u32 slot, u32 column, u32 key = ZERO) const {
    const i64 place = offset(RESULTS) + slot * args.strides[RESULTS].column;
    if constexpr (VALUES) {
      Pack<Score, 1> value = {bits_of_level(mirrored(key))};
      if (!is_decodable(key)) value = load<1>(score(column));
      store(tensors.values + place, value);
      static_cast<i64*>(tensors.indices)[place] = column;
    } else {
      static_cast<int*>(tensors.indices)[place] = paged(column - origin());
    }
  }

  // Whether the results are the window itself, whatever its scores.
  __device__ bool is_taken_whole() const { return ORDER != BY_SCORE && length() <= args.k; }

  __device__ void write_whole(u32 thread, u32 threads) const {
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
    i64 sum = 0;
    u32 rest = number;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      const u32 outer = axis == AXES - 1 ? 0 : rest / args.sizes[axis];
      sum += (rest - outer * args.sizes[axis]) * args.strides[tensor].batch[axis];
      rest = outer;
    }
    return sum;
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

  __device__ u32 paged(u32 column) const {
    if (!args.page_size) return column;
    const u32 page = column / args.page_size;
    const u32 target = __ldg(tensors.pages + offset(PAGES) + page * args.strides[PAGES].column);
    return column + (target - page) * args.page_size;
  }
};
