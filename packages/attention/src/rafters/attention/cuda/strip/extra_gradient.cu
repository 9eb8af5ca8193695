// Partial sums, in float32, of the additional keys' and values' gradients.
//
// A block is one warp, or two that split the head dim. It owns 16 additional keys, and takes every
// `parts`-th run of 16 queries of their image and GQA group, through two stages of shared memory.
// It reads Q and dO once more, and device memory bounds it.
#include "key_products.cuh"

struct Arguments : Operands {
  int parts;
  int positions[3];  // of the longest dilation group
  int batches;
  u32 queries;  // of an image and GQA group, if all dilation groups were that long
};

constexpr int STAGE_BYTES = 16 * RECORD_BYTES;

struct Block {
  const Tensors& tensors;
  const Arguments& arguments;
  u32 digits = blockIdx.x;
  const int head = pop_digit(digits, arguments.heads);
  const int first_key = 16 * pop_digit(digits, u32(arguments.extra_keys + 15) / 16);
  const int part = pop_digit(digits, arguments.parts), image = digits;
  const int d_split = warp_index() % D_SPLITS, first_chunk = d_split * 4 * CHUNKS + quad_lane();

  __device__ int own_key(int r) const { return first_key + quad_index() + 8 * r; }

  template <class Source>
  __device__ OwnTile read(const char* tensor, const Strides& strides) const {
    OwnTile own;
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      const u32 offset = image * strides.batch + head * strides.head +
                         min(own_key(i % 2), arguments.extra_keys - 1) * strides.position[COLUMNS];
      own.chunks[i % 2][i / 2] =
          Source::read(tensor, strides, offset + Source::offset_of(first_chunk), first_chunk,
                       i / 2 * QUAD_BYTES);
    }
    return own.rearranged();
  }

  // A query off the grid is zeros, and so adds nothing.
  __device__ void fetch(u32 first_query, u32 stage) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      u32 index = first_query + quad_index() + 8 * r, position[3] = {}, group[3] = {};
      bool exists = index < arguments.queries;
#pragma unroll
      for (int a = COLUMNS; a >= ROWS; --a) {
        if (a == ROWS ? !HAS_AXIS<ROWS> : a == MIDDLE && !HAS_AXIS<MIDDLE>) continue;
        position[a] = pop_digit(index, arguments.positions[a]);
        group[a] = pop_digit(index, arguments.dilation[a]);
        exists &= position[a] * arguments.dilation[a] + group[a] < arguments.length[a];
      }
      const auto offset_in = [&](const Strides& strides) {
        u32 sum = image * strides.batch + (head * arguments.gqa_group + index) * strides.head;
#pragma unroll
        for (int a = 0; a < 3; ++a) {
          sum += group[a] * strides.group[a] + position[a] * strides.position[a];
        }
        return sum;
      };
      const u32 record = stage + (quad_index() + 8 * r) * RECORD_BYTES;
      const u32 target = chunk_offset(record, first_chunk);
      copy<Channels<D, Q_PACKED>>(target + START<FIRST>, tensors.q, arguments.q, offset_in, exists);
      copy<Channels<DV>>(target + START<SECOND>, tensors.grad, arguments.grad, offset_in, exists);
      cp_async_if<8>(first_chunk == 0, shared_address(shared_memory) + spare_offset(record),
                     element<float2>(tensors.saved, offset_in(arguments.saved)), exists);
    }
    cp_async_commit();
  }

  // `sums` is [parts, B, M, Hkv, DIM].
  template <int DIM>
  __device__ void write(Accumulator& gradient, float factor, char* sums) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const i64 key = i64(part * arguments.batches + image) * arguments.extra_keys + own_key(r);
      float* row = reinterpret_cast<float*>(sums) + (key * arguments.heads + head) * DIM;
      gradient.multiply(r, factor);
      gradient.write_floats<DIM>(own_key(r) < arguments.extra_keys, row, d_split, r);
    }
  }

 private:
  template <class Source>
  __device__ void copy(u32 target, const char* tensor, const Strides& strides, auto offset_in,
                       bool exists) const {
    const u32 offset = offset_in(strides) + Source::offset_of(first_chunk);
#pragma unroll
    for (int byte = 0; byte < SPLIT_BYTES; byte += QUAD_BYTES) {
      Source::copy(true, target + byte, tensor, strides, offset, first_chunk, byte, exists);
    }
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    attention_extra_gradient(const __grid_constant__ Tensors tensors,
                             const __grid_constant__ Arguments arguments) {
  const Block block = {tensors, arguments};
  pdl_wait();
  pdl_launch_dependents();
  u32 query = 16 * block.part, stage = 0;
  block.fetch(query, stage);
  KeyProducts products = {
      block.read<Channels<D, EXTRA_PACKED>>(tensors.extra_k, arguments.extra_k),
      block.read<Channels<DV, EXTRA_PACKED>>(tensors.extra_v, arguments.extra_v)};
  SplitD split_d(2 * STAGE_BYTES);
  for (; query < arguments.queries; stage = STAGE_BYTES - stage) {
    cp_async_wait<0>();
    __syncthreads();
    block.fetch(query += 16 * arguments.parts, STAGE_BYTES - stage);
    const SmemIterator iterator(stage + block.d_split * SPLIT_BYTES, 8 * RECORD_BYTES, 0);
    float scores[2][4], dscores[2][4];
    products.find_weights(scores, dscores, iterator, split_d, block.d_split, arguments, [&] {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        scores[i / 4][i % 4] = unbiased_logit(scores[i / 4][i % 4], arguments);
    });
    products.add(scores, dscores, iterator);
  }
  cp_async_wait<0>();
  block.write<D>(products.dk, arguments.scale, tensors.dextra_k_parts);
  block.write<DV>(products.dv, 1, tensors.dextra_v_parts);
}
