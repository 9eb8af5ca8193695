// The key pass on saved scores, in float32: dV = P^T dO, dK = dS^T Q, and the last sum of the bias
// gradient.
//
// A block walks down the rows of queries that see a strip of an image's keys, with STAGES rows in
// shared memory. A warp takes one of the two products for a few columns. Each lane has a few
// channels, and sums for as many rows of keys as a window has. FMAs beat TF32's three products
// here, as they skip the rows that do not meet. Device memory bounds it.
#include "../window.cuh"
#include "bias.cuh"
#include "saved_scores.cuh"

struct Arguments : Operands {
  int strips;     // that cover the widest dilation group
  int parts;      // of a strip
  int part_rows;  // of each
  int staged;     // columns
};

// A warp has a lane for each pair of so many columns of keys and of queries.
constexpr int KEYS = 4, QUERIES = WARP / KEYS;
constexpr int DEPTH = SIZE[ROWS];
// Whether each window has a row of keys for each row of its slots.
constexpr bool SEES_ALL_ROWS = !is_causal(ROWS) && !is_clipped(ROWS);
constexpr int TOKEN_BYTES = D * sizeof(float), RECORD_BYTES = 2 * TOKEN_BYTES + SAVED_BYTES;
using Channels = Pack<float, D / WARP>;

// One dilation group, along one axis.
template <int A>
struct Group {
  int index, length;

  __device__ Group(u32& block_digits, const Arguments& arguments)
      : index(pop_digit(block_digits, arguments.dilation[A])),
        length(group_length(arguments.length[A], index, arguments.dilation[A])) {}

  __device__ Range run(int first, int count) const { return {first, min(first + count, length)}; }

  __device__ Range keys(int query) const {
    return keys_of(query, length, int(SIZE[A]), int(STRIDE[A]), A);
  }

  __device__ Range queries(Range keys) const {
    const auto of = [&](int key) { return queries_of(key, length, SIZE[A], STRIDE[A], A); };
    return {of(keys.first).first, of(keys.end - 1).end};
  }
};

// A row of keys has the index of its slot.
struct Sums {
  float values[DEPTH][KEYS][Channels::SIZE] = {};

  // Of one query. `weights` goes by key, then row.
  __device__ void add(const float4* weights, const Channels query) {
#pragma unroll
    for (int i = 0; i < KEYS * DEPTH; ++i) {
      const float4 four = weights[i / 4];
#pragma unroll
      for (int c = 0; c < Channels::SIZE; ++c)
        values[i % DEPTH][i / DEPTH][c] += (&four.x)[i % 4] * query[c];
    }
  }

  // Calls `write(key, channels)` for each key of a row, and clears its sums.
  __device__ void complete(u32 row, auto write) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      // Without the vote, the compiler indexes the sums, and so moves them to local memory.
      if (!is_uniformly(row % DEPTH == i)) continue;
#pragma unroll
      for (int key = 0; key < KEYS; ++key) {
        write(key, Channels::from(values[i][key]));
#pragma unroll
        for (float& sum : values[i][key]) sum = 0;
      }
    }
  }
};

// An iteration takes one row of one query head of the GQA group.
struct Block {
  const Tensors& tensors;
  const Arguments& arguments;
  u32 digits = blockIdx.x;
  const int head = pop_digit(digits, arguments.heads);
  const Group<COLUMNS> columns{digits, arguments};
  const int first_column = pop_digit(digits, arguments.strips) * KEYS * (warp_count() / 2);
  const Group<ROWS> rows{digits, arguments};
  const Range own_rows =
      rows.run(pop_digit(digits, arguments.parts) * arguments.part_rows, arguments.part_rows);
  const int image = digits, gqa_group = GQA ? arguments.gqa_group : 1;
  const Range halo_rows = rows.queries(own_rows);
  const Range halo_columns = columns.queries(columns.run(first_column, KEYS*(warp_count() / 2)));

  __device__ int iterations() const { return halo_rows.size() * gqa_group; }

  __device__ char* token(char* tensor, const Strides& strides, int of_head, int row,
                         int column) const {
    const u32 origin = image * strides.batch + rows.index * strides.group[ROWS] +
                       columns.index * strides.group[COLUMNS] + of_head * strides.head;
    return element<char, 16>(
        tensor, origin + row * strides.position[ROWS] + column * strides.position[COLUMNS]);
  }

  // A staged query's record is its dO, its Q and its saved scores.
  __device__ char* record(u32 iteration, int column) const {
    return shared_memory +
           (iteration % STAGES * arguments.staged + column - halo_columns.first) * RECORD_BYTES;
  }

  // Each warp takes whole tokens.
  __device__ void fetch(int iteration) const {
    const int row = halo_rows.first + iteration / gqa_group,
              of_head = head * gqa_group + iteration % gqa_group;
    const int end = iteration < iterations() ? halo_columns.end : 0, byte = 16 * lane_index();
#pragma unroll 1
    for (int column = halo_columns.first + warp_index(); column < end; column += warp_count()) {
      const auto copy = [&](int start, int bytes, char* tensor, const Strides& strides) {
        cp_async_if<16>(byte < bytes, shared_address(record(iteration, column)) + start + byte,
                        token(tensor, strides, of_head, row, column) + byte, true);
      };
      copy(0, TOKEN_BYTES, tensors.grad, arguments.grad);
      copy(TOKEN_BYTES, TOKEN_BYTES, tensors.q, arguments.q);
      copy(2 * TOKEN_BYTES, SAVED_BYTES, tensors.saved, arguments.saved);
    }
    cp_async_commit();
  }
};

struct KeyGradient {
  const Block& block;
  const u32 warp = warp_uniform(warp_index());
  const bool is_dk = warp % 2;
  const Range own_columns = block.columns.run(block.first_column + warp / 2 * KEYS, KEYS);
  const Range halo_columns = block.columns.queries(own_columns);
  int done = block.rows.keys(block.halo_rows.first).first;  // the first row that `sums` holds
  Sums sums;

  __device__ void add(int iteration, int row) {
    const Arguments& arguments = block.arguments;
    const int lane = lane_index(), key = own_columns.first + lane % KEYS;
    const Range seen_rows = block.rows.keys(row);
    float* weights =
        reinterpret_cast<float*>(shared_memory + STAGES * arguments.staged * RECORD_BYTES) +
        warp * WARP * DEPTH;
#pragma unroll 1
    for (int first = halo_columns.first; first < halo_columns.end; first += QUERIES) {
      const int count = min(halo_columns.end - first, QUERIES),
                query = first + min(lane / KEYS, count - 1);
      const bool is_seen = block.columns.keys(query).contains(key);
      const char* slots = block.record(iteration, query) + 2 * TOKEN_BYTES;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const bool is_filled =
            SEES_ALL_ROWS || u32(i + DEPTH - seen_rows.first % DEPTH) % DEPTH < seen_rows.size();
        const float weight = reinterpret_cast<const float*>(slots + slot_offset(i, key))[is_dk] *
                             (is_dk ? arguments.scale : 1);
        weights[lane * DEPTH + i] = is_seen && is_filled ? weight : 0;
      }
      __syncwarp();
      const auto* channels =
          reinterpret_cast<const Channels*>(block.record(iteration, first)) + is_dk * WARP + lane;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        sums.add(reinterpret_cast<const float4*>(weights) + i * DEPTH,
                 channels[i * (RECORD_BYTES / Channels::BYTES)]);
      }
    }
  }

  // Of the rows before `end`, those that the block owns.
  __device__ void write(int end) {
    char* tensor = is_dk ? block.tensors.dk : block.tensors.dv;
    const Strides& strides = is_dk ? block.arguments.dk : block.arguments.dv;
#pragma unroll 1
    for (; done < end; ++done) {
      sums.complete(done, [&](int i, const Channels& channels) {
        char* token = block.token(tensor, strides, block.head, done, own_columns.first + i);
        st_global_if(block.own_rows.contains(done) & (i < own_columns.size()),
                     reinterpret_cast<float*>(token) + lane_index() * Channels::SIZE, channels);
      });
    }
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_apply_scores(const __grid_constant__ Tensors tensors,
                           const __grid_constant__ Arguments arguments) {
  const Block block = {tensors, arguments};
  pdl_wait();
  pdl_launch_dependents();
  if (BIASED && arguments.drpb_parts) add_bias_parts(tensors, arguments);
  if (block.own_rows.size() <= 0 || block.first_column >= block.columns.length) return;
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) block.fetch(i);
  KeyGradient gradient = {block};
  for (int i = 0; i < block.iterations(); ++i) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    block.fetch(i + STAGES - 1);
    if (gradient.own_columns.size() <= 0) continue;
    const int first = block.halo_rows.first, next_row = first + (i + 1) / block.gqa_group;
    gradient.add(i, first + i / block.gqa_group);
    gradient.write(next_row < block.halo_rows.end ? block.rows.keys(next_row).first
                                                  : block.own_rows.end);
  }
}
