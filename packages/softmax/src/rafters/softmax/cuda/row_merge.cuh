// Merges the partials of a tile's rows, each of which is shared by `parts` threads of a block.
#pragma once
#include "math.cuh"

static_assert(PACK == 1 && LANES == 1, "a thread reduces single columns of its own rows");

// It takes the start of dynamic shared memory, as much as `merge_bytes` in launch.py says.
class RowMerge {
 public:
  __device__ RowMerge(const Scale& scale, u32 rows, u32 parts)
      : scale(scale), rows(rows), parts(parts) {}

  // Each row's result.
  __device__ static Partial* merged() {
    extern __shared__ uint4 smem[];
    return reinterpret_cast<Partial*>(smem);
  }

  // All threads call it, and up to a warp merges each row.
  __device__ void over_block(u32 row, u32 part, Partial own) const {
    const u32 pitch = parts | 1;
    Partial* partials = merged() + rows;
    if (row < rows && part < parts) partials[row * pitch + part] = own;
    __syncthreads();
    const u32 lane_bits = min(bfind(parts), 5u), lanes = 1u << lane_bits;
    row = threadIdx.x >> lane_bits, part = threadIdx.x & lanes - 1;
    own = {Partial::LOWEST, 0.f};
#pragma unroll 1
    for (u32 i = part; i < parts && row < rows; i += lanes) {
      own = Partial::merge(scale, own, partials[row * pitch + i]);
    }
    float row_max = own.row_max;
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2) {
      if (!BACKWARD && step < lanes)
        row_max = fmaxf(row_max, __shfl_xor_sync(FULL_MASK, row_max, step));
    }
    float row_sum = own.rescaled_sum(scale, row_max);
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2) {
      if (step < lanes) row_sum += __shfl_xor_sync(FULL_MASK, row_sum, step);
    }
    if (part == 0 && row < rows) merged()[row] = {row_max, row_sum};
    __syncthreads();
  }

  // Then merges the results of a cluster's `splits` blocks. `cluster_wait` must precede the exit.
  __device__ void over_cluster(u32 splits) const {
    Partial* published = merged() + rows + threadIdx.x;
    if (threadIdx.x < rows) *published = merged()[threadIdx.x];
    cluster_sync();
    if (threadIdx.x < rows) {
      Partial all[16];
#pragma unroll
      for (u32 i = 0; i < 16; ++i) {
        Pack<float, 2> pair = Pack<float, 2>::from({Partial::LOWEST, 0.f});
        if (i < splits) pair = ld_shared_cluster<2>(i, &published->row_max);
        all[i] = {pair[0], pair[1]};
      }
      merged()[threadIdx.x] = merge_all({Partial::LOWEST, 0.f}, all);
    }
    __syncthreads();
    cluster_arrive();
  }

  // Or those of any `splits` blocks, through `(splits + 1) * rows` zeroed `words`.
  // Each block merges `merged_rows` rows. Unless those are all, the results go round once more.
  __device__ void over_splits(u64* words, u32 split, u32 splits, u32 merged_rows) const {
    const bool has_row = threadIdx.x < rows;
    if (has_row) st_relaxed(words + split * rows + threadIdx.x, merged()[threadIdx.x].encode());
    const u32 first = merged_rows < rows ? min(split * merged_rows, rows) : 0;
    const u32 count = min(merged_rows, rows - first);
    if (count)
      RowMerge(scale, count, min(blockDim.x / count, splits)).gather(words + first, rows, splits);
    if (merged_rows == rows) return;

    u64 *results = words + splits * rows, word = 0;
    if (threadIdx.x < count)
      st_relaxed(results + first + threadIdx.x, merged()[threadIdx.x].encode());
    while (has_row && !word) word = ld_relaxed(results + threadIdx.x);
    if (has_row) merged()[threadIdx.x] = Partial::decode(word);
    __syncthreads();
  }

 private:
  const Scale& scale;
  u32 rows, parts;

  template <int N>
  __device__ Partial merge_all(Partial own, const Partial (&others)[N]) const {
    float row_max = own.row_max;
#pragma unroll
    for (const Partial& other : others) row_max = fmaxf(row_max, other.row_max);
    own = {row_max, own.rescaled_sum(scale, row_max)};
#pragma unroll
    for (const Partial& other : others) own.row_sum += other.rescaled_sum(scale, row_max);
    return own;
  }

  // Waits for the partials of `splits` blocks, which lie `pitch` apart, and merges them.
  __device__ void gather(const u64* partials, u32 pitch, u32 splits) const {
    constexpr int BATCH = 4;
    const u32 part = threadIdx.x / rows, row = threadIdx.x - part * rows;
    partials += row;
    Partial own = {Partial::LOWEST, 0.f};
    const u64 nothing = own.encode();
#pragma unroll 1
    for (u32 first = part; first < splits && part < parts; first += BATCH * parts) {
      u64 words[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) words[i] = first + i * parts < splits ? 0 : nothing;
      for (bool is_late = true; is_late;) {
        is_late = false;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (!words[i]) words[i] = ld_relaxed(partials + (first + i * parts) * pitch);
        }
#pragma unroll
        for (const u64 word : words) is_late |= !word;
      }
      Partial batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = Partial::decode(words[i]);
      own = merge_all(own, batch);
    }
    __syncthreads();  // the last results have been read
    over_block(row, part, own);
  }
};
