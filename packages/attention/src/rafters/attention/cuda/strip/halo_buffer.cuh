// The halo of a block's tiles, in a circular buffer of rows in shared memory, filled by `cp.async`.
//
// Rows stay while the next iteration needs them, so each is loaded once. While the warps compute,
// as many of the next iteration's rows arrive as there is room for. Tokens off the grid are zeros.
#pragma once
#include "strip.cuh"

// The staged tensors are keys and values, or else queries and gradients with their statistics.
struct HaloBuffer {
  const Strip& strip;
  const Tensors& tensors;
  Iteration now, next;

  __device__ HaloBuffer(const Strip& strip, const Tensors& tensors)
      : strip(strip),
        tensors(tensors),
        now(strip.first_iteration()),
        iterations_left(strip.iterations()) {
    fetch(now, now.rows, blockDim.x);
  }

  __device__ bool has_next() const { return iterations_left > 1; }

  // Begins an iteration: waits for its rows and all other copies, and prefetches the next one's.
  __device__ void enter() {
    next = strip.after(now);
    if (OWNS_KEYS && continues()) next.rows.end = max(next.rows.end, now.rows.end);
    cp_async_wait<0>();
    __syncthreads();
    const u32 threads = STAGGERS ? min(blockDim.x, 4 * WARP) : blockDim.x;
    if (has_next()) fetch(next, {first_new_row(), first_late_row()}, threads);
  }

  // Ends an iteration. The rows that had no room until now are loaded late.
  __device__ void advance() {
    if (first_late_row() < next.rows.end) {
      __syncthreads();
      fetch(next, {first_late_row(), next.rows.end}, blockDim.x);
    }
    origin = after(origin, (continues() ? next.rows.first : now.rows.end) - now.rows.first);
    now = next;
    --iterations_left;
  }

  // Where a staged token lies.
  __device__ u32 offset(int row, int y, int x) const {
    const int middle = y - strip.staged_middle.first, column = x - strip.staged_columns.first;
    return after(origin, row - now.rows.first) +
           (middle * strip.arguments.staged[COLUMNS] + column) * RECORD_BYTES;
  }

 private:
  // With large tokens an SM holds one block. Then one warp of each scheduler issues the loads while
  // the other starts to compute, so that they do not compete for the same units.
  static constexpr bool STAGGERS = TOKEN_BYTES > 64;
  static constexpr bool FIRST_PACKED = OWNS_KEYS ? Q_PACKED : K_PACKED;
  static constexpr bool SECOND_PACKED = OWNS_KEYS || V_PACKED;

  int iterations_left;
  u32 origin = 0;  // where the first row of `now` lies
  u32 free = 0;    // where the next row goes

  __device__ bool continues() const { return next.step > 0 && strip.gqa_iterations() == 1; }
  __device__ int first_new_row() const { return continues() ? now.rows.end : next.rows.first; }

  __device__ int first_late_row() const {
    return min(next.rows.end, first_new_row() + strip.arguments.staged[ROWS] - now.rows.size());
  }

  __device__ u32 after(u32 offset, int rows) const {
    return wrapped(offset + rows * strip.arguments.row_bytes, strip.arguments.buffer_bytes);
  }

  // A token to load. Its position counts from the first loaded token's.
  struct Token {
    u32 position[3], target;
    bool predicate, exists;

    __device__ u32 offset(const Strides& strides, u32 first) const {
      for (int axis = 0; axis < 3; ++axis) first += position[axis] * strides.position[axis];
      return first;
    }
  };

  // LANES threads take each token of these rows. A thread's COPIES are unrolled so that each has
  // its own address registers, which `cp.async` holds until it leaves the queue.
  template <int LANES, int COPIES, class Copy>
  __device__ void each_token(Range rows, u32 threads, Copy copy) const {
    const Arguments& arguments = strip.arguments;
    const u32 width = arguments.staged[COLUMNS];
    const u32 plane = strip.middle.EXISTS ? width * arguments.staged[MIDDLE] : width;
    const u32 count = STAGGERS && threadIdx.x >= threads ? 0 : rows.size() * plane;
    const u32 step = threads / LANES;
    const Range columns = strip.staged_columns;
    const u32 real_columns = min(columns.end, strip.columns.length) - columns.first;
    u32 first = threadIdx.x / LANES;
    if constexpr (LANES == 4) first = first / 8 * 8 + interleaved(first % 8);
#pragma unroll 1
    for (; first < count; first += COPIES * step) {
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const u32 index = first + i * step;
        const u32 row = IS_SEQUENCE ? 0 : __umulhi(index, arguments.per_row);
        const u32 rest = index - row * plane;
        const u32 y = strip.middle.EXISTS ? __umulhi(rest, arguments.per_width) : 0;
        const u32 x = rest - y * width;
        const bool exists = (x < real_columns) & (rows.first + row < strip.rows.length) &
                            (strip.staged_middle.first + y < strip.middle.length);
        const u32 target = wrapped(free + index * RECORD_BYTES, arguments.buffer_bytes);
        copy(Token{{row, y, x}, target, index < count, exists});
      }
    }
  }

  // All threads call this, and the first `threads` of them do it.
  __device__ void fetch(const Iteration& iter, Range rows, u32 threads) {
    constexpr int LANES = TOKEN_BYTES / 16, COPIES = FIRST_PACKED && SECOND_PACKED ? 4 : 1;
    const Arguments& arguments = strip.arguments;
    const auto start = [&](const Strides& strides, u32 chunk_offset) {
      const u32 fixed = strip.origin(strides, strip.staged_head(iter)) + chunk_offset +
                        strip.staged_middle.first * strides.position[MIDDLE] +
                        strip.staged_columns.first * strides.position[COLUMNS];
      return fixed + iter.image * strides.batch + rows.first * strides.position[ROWS];
    };
    const Strides& a = OWNS_KEYS ? arguments.q : arguments.k;
    const Strides& b = OWNS_KEYS ? arguments.grad : arguments.v;
    const u32 chunk = threadIdx.x % LANES;
    const u32 first = start(a, FIRST_PACKED * chunk), second = start(b, SECOND_PACKED * chunk);
    each_token<LANES, COPIES>(rows, threads, [&](const Token& token) {
      copy<FIRST_PACKED>(token, FIRST, chunk, OWNS_KEYS ? tensors.q : tensors.k, a, first);
      copy<SECOND_PACKED>(token, SECOND, chunk, OWNS_KEYS ? tensors.grad : tensors.v, b, second);
    });
    if constexpr (OWNS_KEYS) {
      const u32 third = start(arguments.statistics, 0);
      each_token<1, 1>(rows, threads, [&](const Token& token) {
        const u32 offset = token.offset(arguments.statistics, third);
        cp_async_if<8>(true, shared_address(shared_memory) + token.target + SPARE,
                       element<float2>(tensors.statistics, offset), token.exists);
      });
    }
    // Commit now, or the wait for this group would include the loads that follow.
    cp_async_commit();
    free = after(free, rows.size());
  }

  template <bool PACKED>
  __device__ static void copy(const Token& token, int tensor_offset, u32 chunk, const char* tensor,
                              const Strides& strides, u32 first) {
    const u32 offset = token.offset(strides, first);
    const u32 target = token.target + chunk * 16 + tensor_offset;
    if constexpr (PACKED) {
      cp_async_if<16>(token.predicate, shared_address(shared_memory) + target,
                      element<T, 16>(tensor, offset), token.exists);
    } else {
      *reinterpret_cast<Chunk*>(shared_memory + target) =
          token.exists ? gather_chunk(tensor, strides, offset, chunk) : Chunk{};
    }
  }
};
