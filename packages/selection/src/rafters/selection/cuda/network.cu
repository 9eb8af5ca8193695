// Exact top-k of short rows, by sorting networks. A row belongs to a thread, or to LANES of them.
// Each keeps its best K entries in registers, and sorts the next K and merges them in. Scores and
// results pass through shared memory, so that global accesses are coalesced. The time does not
// depend on the scores. Bound by memory for a small K, and else by integer instructions.
#include "arguments.cuh"
#include "sorting_network.cuh"

// A key above a column. A 16-bit score's fits in one word, which costs a third as much to sort.
using Entry = conditional_t<sizeof(Score) == 2, u32, u64>;
constexpr Entry ABSENT = ~Entry(0);
constexpr u32 COLUMN_MASK = 0x1fff;  // the bits that a float16 lacks

constexpr bool STAGED = STRIDE == 1;
constexpr int CHUNK = K < 8 ? 8 : K;  // scores that a lane takes at once

__device__ Entry entry_of(float score, u32 column) {
  const u32 key = OrderedKeys<float, LARGEST>::fast(score);
  return sizeof(Score) == 2 ? key & ~COLUMN_MASK | column : make_entry(key, column);
}

// Leaves this lane's best entries in `best`. A row's lanes take VECTOR scores each in turn.
__device__ void scan(const Row& row, const Score* scores, Entry (&best)[K]) {
  const u32 lane_column = threadIdx.x % LANES * VECTOR;
  const auto column = [](int i) { return i / VECTOR * LANES * VECTOR + i % VECTOR; };
#pragma unroll
  for (Entry& entry : best) entry = ABSENT;
#pragma unroll 1
  for (u32 start = row.begin / VECTOR * VECTOR; start < row.end; start += LANES * CHUNK) {
    const u32 first = start + lane_column;
    Entry entries[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i += VECTOR) {
      Pack<Score, VECTOR> pack = {};
      if constexpr (!STAGED) {
        if (first + column(i) < row.end) pack = ld_global<VECTOR>(row.score(first + column(i)));
      } else if constexpr (sizeof(pack) == pack.BYTES) {
        pack = *reinterpret_cast<const Pack<Score, VECTOR>*>(scores + first + column(i));
      } else {
        pack.words[0] = *reinterpret_cast<const u16*>(scores + first + column(i));
      }
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) entries[i + j] = entry_of(pack[j], first + column(i + j));
    }
    if (start < row.begin || start + LANES * CHUNK > row.end) {
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        if (first + column(i) - row.begin >= row.length()) entries[i] = ABSENT;
      }
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i += K) {
      sort<K>(entries + i);
      keep_lowest<K>(best, entries + i);
    }
  }
}

// Writes the columns of a row's k best entries, in the results' order.
__device__ void list_columns(Entry (&best)[K], u32 k, u16* target) {
#pragma unroll 1
  for (int distance = 1; distance < LANES; distance *= 2) {
    Entry other[K];
#pragma unroll
    for (int i = 0; i < K; ++i) other[i] = __shfl_xor_sync(FULL_MASK, best[i], distance);
    keep_lowest<K>(best, other);
  }
  u32 columns[K];
#pragma unroll
  for (int i = 0; i < K; ++i) columns[i] = i < k ? u32(best[i]) & COLUMN_MASK : COLUMN_MASK;
  if constexpr (ORDER != BY_SCORE) sort<K>(columns);
  if (threadIdx.x % LANES) return;
#pragma unroll
  for (int i = 0; i < K; ++i) target[i] = columns[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    topk_network(const __grid_constant__ Tensors tensors, const __grid_constant__ Arguments args) {
  constexpr int PITCH = K | 2 * (K > 2);  // an odd number of words
  extern __shared__ uint4 smem[];         // the winners' columns, then the scores
  u16* columns = reinterpret_cast<u16*>(smem);
  const u32 first_row = blockIdx.x * args.tile_rows;
  const u32 rows = min(args.rows - first_row, args.tile_rows);
  const auto offset = [&](u32 row) {
    return batch_offset(first_row + row, args.sizes, args.strides[SCORES].batch);
  };
  const StagedTile tile(tensors.scores, offset, smem + (args.tile_rows * PITCH + 7) / 8,
                        args.staging, rows, args.width);
  pdl_wait();
  if constexpr (STAGED) {
    tile.load();
    cp_async_wait<0>();
    __syncthreads();
  }

#pragma unroll 1
  for (u32 i = threadIdx.x / LANES; i < args.tile_rows; i += THREADS / LANES) {
    Entry best[K];
    scan(Row(tensors, args, first_row + i), tile.row(i), best);
    list_columns(best, args.k, columns + i * PITCH);
  }
  __syncthreads();

  // Neighbouring threads write neighbouring results: along a row, or else across the rows.
  const bool along_rows = args.strides[RESULTS].column == 1;
  const u32 side = along_rows ? args.k : rows;
  const auto sides = SmallDivisor::of(side);
#pragma unroll 2
  for (u32 result = threadIdx.x; result < rows * args.k; result += THREADS) {
    const u32 slow = sides.divide(result), fast = result - slow * side;
    const u32 i = along_rows ? slow : fast, slot = along_rows ? fast : slow;
    const Row row(tensors, args, first_row + i);
    const u32 column = columns[i * PITCH + slot];
    if (!VALUES && column == COLUMN_MASK) {
      row.write_none(slot);
    } else if constexpr (VALUES && STAGED) {
      row.write(slot, column,
                Pack<Score, 1>{reinterpret_cast<const BitsOf<Score>*>(tile.row(i))[column]});
    } else {
      row.write(slot, column);
    }
  }
}
