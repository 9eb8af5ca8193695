// A block's walk down its strip, with the halo in a ring of rows in shared memory.
//
// Rows stay while the next visit needs them, so each is fetched once. While the warps compute, as
// many of the next visit's rows arrive as the ring has room for. Tokens off the grid are zeros.
#pragma once
#include "strip.cuh"

// The staged tensors are keys and values, or else queries and gradients with their statistics.
struct Ring {
  const Strip& strip;
  const Tensors& tensors;
  Visit now, next;

  __device__ Ring(const Strip& strip, const Tensors& tensors)
      : strip(strip), tensors(tensors), now(strip.first_visit()), visits_left(strip.visits()) {
    fetch(now, now.rows, blockDim.x);
  }

  __device__ bool has_next() const { return visits_left > 1; }

  // Waits for the rows of `now`, and for all other copies.
  __device__ void enter() {
    next = strip.after(now);
    if (OWNS_KEYS && continues()) next.rows.end = max(next.rows.end, now.rows.end);
    await_copies<0>();
    __syncthreads();
    const u32 threads = STAGGERS ? min(blockDim.x, 4 * WARP) : blockDim.x;
    if (has_next()) fetch(next, {first_new_row(), first_late_row()}, threads);
  }

  __device__ void advance() {
    if (first_late_row() < next.rows.end) {
      __syncthreads();
      fetch(next, {first_late_row(), next.rows.end}, blockDim.x);
    }
    origin = after(origin, (continues() ? next.rows.first : now.rows.end) - now.rows.first);
    now = next;
    --visits_left;
  }

  // Where a staged token lies.
  __device__ u32 offset(int row, int y, int x) const {
    const int line = y - strip.staged_middle.first, column = x - strip.staged_columns.first;
    return after(origin, row - now.rows.first) +
           (line * strip.arguments.staged[COLUMNS] + column) * RECORD_BYTES;
  }

 private:
  static constexpr bool OWNS_KEYS = config::OWNS_KEYS;
  // An SM holds one block of large tokens. Then one warp of each scheduler fetches, while the other
  // starts to compute, and so they do not want the same units at the same time.
  static constexpr bool STAGGERS = TOKEN_BYTES > 64;
  static constexpr bool FIRST_PACKED = OWNS_KEYS ? config::Q_PACKED : config::K_PACKED;
  static constexpr bool SECOND_PACKED = OWNS_KEYS || config::V_PACKED;

  int visits_left;
  u32 origin = 0;  // where the first row of `now` lies
  u32 free = 0;    // where the next row goes

  __device__ bool continues() const { return next.step > 0 && strip.members() == 1; }
  __device__ int first_new_row() const { return continues() ? now.rows.end : next.rows.first; }

  __device__ int first_late_row() const {
    return min(next.rows.end, first_new_row() + strip.arguments.staged[ROWS] - now.rows.size());
  }

  __device__ u32 after(u32 offset, int rows) const {
    return wrapped(offset + rows * strip.arguments.row_bytes, strip.arguments.ring_bytes);
  }

  // One to fetch. Its position counts from the first one's.
  struct Token {
    u32 position[3], target;
    bool is_wanted, exists;

    __device__ u32 offset(const View& view, u32 first) const {
      for (int axis = 0; axis < 3; ++axis) first += position[axis] * view.position[axis];
      return first;
    }
  };

  // LANES threads take each token of these rows. A thread's BATCH copies get registers of their
  // own, as a copy holds them until it leaves the queue.
  template <int LANES, int BATCH, class Copy>
  __device__ void each_token(Span rows, u32 threads, Copy copy) const {
    const Arguments& arguments = strip.arguments;
    const u32 width = arguments.staged[COLUMNS];
    const u32 plane = strip.middle.EXISTS ? width * arguments.staged[MIDDLE] : width;
    const u32 count = STAGGERS && threadIdx.x >= threads ? 0 : rows.size() * plane;
    const u32 step = threads / LANES;
    const Span columns = strip.staged_columns;
    const u32 real_columns = min(columns.end, strip.columns.length) - columns.first;
    u32 first = threadIdx.x / LANES;
    if constexpr (LANES == 4) first = first / 8 * 8 + interleaved(first % 8);
#pragma unroll 1
    for (; first < count; first += BATCH * step) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 index = first + i * step;
        const u32 row = IS_SEQUENCE ? 0 : __umulhi(index, arguments.per_row);
        const u32 rest = index - row * plane;
        const u32 y = strip.middle.EXISTS ? __umulhi(rest, arguments.per_line) : 0;
        const u32 x = rest - y * width;
        const bool exists = (x < real_columns) & (rows.first + row < strip.rows.length) &
                            (strip.staged_middle.first + y < strip.middle.length);
        const u32 target = wrapped(free + index * RECORD_BYTES, arguments.ring_bytes);
        copy(Token{{row, y, x}, target, index < count, exists});
      }
    }
  }

  // All threads call this, and the first `threads` of them do it.
  __device__ void fetch(const Visit& visit, Span rows, u32 threads) {
    constexpr int LANES = TOKEN_BYTES / 16, BATCH = FIRST_PACKED && SECOND_PACKED ? 4 : 1;
    const Arguments& arguments = strip.arguments;
    const auto start = [&](const View& view, u32 more) {
      const u32 fixed = strip.origin(view, strip.staged_head(visit)) + more +
                        strip.staged_middle.first * view.position[MIDDLE] +
                        strip.staged_columns.first * view.position[COLUMNS];
      return fixed + visit.image * view.batch + rows.first * view.position[ROWS];
    };
    const View& a = OWNS_KEYS ? arguments.q : arguments.k;
    const View& b = OWNS_KEYS ? arguments.grad : arguments.v;
    const u32 chunk = threadIdx.x % LANES;
    const u32 first = start(a, FIRST_PACKED * chunk), second = start(b, SECOND_PACKED * chunk);
    each_token<LANES, BATCH>(rows, threads, [&](const Token& token) {
      copy<FIRST_PACKED>(token, FIRST, chunk, OWNS_KEYS ? tensors.q : tensors.k, a, first);
      copy<SECOND_PACKED>(token, SECOND, chunk, OWNS_KEYS ? tensors.grad : tensors.v, b, second);
    });
    if constexpr (OWNS_KEYS) {
      const u32 third = start(arguments.statistics, 0);
      each_token<1, 1>(rows, threads, [&](const Token& token) {
        const u32 offset = token.offset(arguments.statistics, third);
        copy_async_if<8>(true, shared_address(shared_memory) + token.target + SPARE,
                         element<float2>(tensors.statistics, offset), token.exists);
      });
    }
    // Now, or the wait for this group would include the loads that follow.
    commit_copies();
    free = after(free, rows.size());
  }

  template <bool PACKED>
  __device__ static void copy(const Token& token, int place, u32 chunk, const char* tensor,
                              const View& view, u32 first) {
    const u32 offset = token.offset(view, first), target = token.target + chunk * 16 + place;
    if constexpr (PACKED) {
      copy_async_if<16>(token.is_wanted, shared_address(shared_memory) + target,
                        element<T, 16>(tensor, offset), token.exists);
    } else {
      *reinterpret_cast<Chunk*>(shared_memory + target) =
          token.exists ? gather_chunk(tensor, view, offset, chunk) : Chunk{};
    }
  }
};
