// The halo of a block's tiles, in a circular buffer of rows in shared memory, filled by `cp.async`.
//
// Rows stay while the next iteration needs them, so each is loaded once. While the warps compute,
// as many of the next iteration's rows arrive as there is room for. Tokens off the grid are zeros,
// but on a wrapped axis they come from its other end. Keys that the mask hides are zeros too, and a
// record's first spare byte tells whether its key is shown.
//
// The largest tokens leave no such room. In a query pass that ALTERNATES, keys then arrive while it
// reads values, and values while it reads keys.
#pragma once
#include "extra_keys.cuh"

// The staged tensors are keys and values, or else queries, gradients and what was saved.
struct HaloBuffer {
  const Strip& strip;
  const Tensors& tensors;
  Iteration now, next;

  __device__ HaloBuffer(const Strip& strip, const Tensors& tensors)
      : strip(strip),
        tensors(tensors),
        now(strip.first_iteration()),
        iterations_left(strip.iterations()) {
    if constexpr (HAS_EXTRA) ExtraKeys{strip, now}.fetch(tensors);
    fetch<!ALTERNATES>(now, late_rows = now.rows, blockDim.x);
  }

  __device__ bool has_next() const { return iterations_left > 1; }

  // Begins an iteration: waits for its rows and all other copies, and prefetches the next one's.
  __device__ void enter() {
    next = strip.after(now);
    if (OWNS_KEYS && continues()) next.rows.end = max(next.rows.end, now.rows.end);
    cp_async_wait<0>();
    __syncthreads();
    if constexpr (ALTERNATES) return fetch<true, false>(now, late_rows, blockDim.x);
    if constexpr (HAS_EXTRA) {
      if (has_next() && next.step == 0) ExtraKeys{strip, next}.fetch(tensors);
    }
    const u32 threads = STAGGERS ? min(blockDim.x, 4 * WARP) : blockDim.x;
    if (has_next()) fetch(next, {first_new_row(), first_late_row()}, threads);
  }

  // If it ALTERNATES: after the last use of the values, and before the first of the keys.
  __device__ void switch_to_keys() {
    if constexpr (ALTERNATES) {
      cp_async_wait<0>();
      __syncthreads();
      late_rows = {first_new_row(), next.rows.end};
      if (has_next()) fetch<false, true>(next, late_rows, blockDim.x);
    }
  }

  // After an iteration's last read: loads the late rows, which had no room until now.
  __device__ void fetch_late() {
    if (!ALTERNATES && first_late_row() < next.rows.end) {
      __syncthreads();
      fetch(next, {first_late_row(), next.rows.end}, blockDim.x);
    }
  }

  // Ends an iteration, after `fetch_late`.
  __device__ void advance() {
    origin = after(origin, (continues() ? next.rows.first : now.rows.end) - now.rows.first);
    now = next;
    --iterations_left;
  }

  // Where a staged token's record lies.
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
  static constexpr bool HIDES_KEYS = MASKED && !OWNS_KEYS;
  using First = Channels<D, FIRST_PACKED>;
  using Second = Channels<DV, SECOND_PACKED>;

  int iterations_left;
  Range late_rows;  // if it ALTERNATES, those whose keys are yet to be loaded
  u32 origin = 0;   // where the first row of `now` lies
  u32 free = 0;     // where the next row goes

  __device__ bool continues() const { return next.step > 0 && strip.rounds() == 1; }
  __device__ int first_new_row() const { return continues() ? now.rows.end : next.rows.first; }

  __device__ int first_late_row() const {
    return min(next.rows.end, first_new_row() + strip.arguments.staged[ROWS] - now.rows.size());
  }

  __device__ u32 after(u32 offset, int rows) const {
    return wrapped(offset + rows * strip.arguments.row_bytes, strip.arguments.buffer_bytes);
  }

  // A token to load. Its position counts from the first loaded token's.
  struct Token {
    u32 position[3], record;
    bool predicate, exists;

    __device__ u32 offset(const Strides& strides, u32 first) const {
      for (int axis = 0; axis < 3; ++axis) first += position[axis] * strides.position[axis];
      return first;
    }
  };

  // LANES threads take each token of these rows. A thread's COPIES are unrolled so that each has
  // its own address registers, which `cp.async` holds until it leaves the queue.
  template <int LANES, int COPIES, class Copy>
  __device__ void each_token(const Iteration& iter, Range rows, u32 threads, Copy copy) const {
    const Arguments& arguments = strip.arguments;
    const u32 width = arguments.staged[COLUMNS];
    const u32 plane = strip.middle.EXISTS ? width * arguments.staged[MIDDLE] : width;
    const u32 count = STAGGERS && threadIdx.x >= threads ? 0 : rows.size() * plane;
    const u32 step = threads / LANES;
    const Range columns = strip.staged_columns;
    const int real_length = strip.columns.length * (wraps(COLUMNS) ? 2 : 1);
    const u32 real_columns = min(columns.end, real_length) - columns.first;
    u32 first = threadIdx.x / LANES;
    if constexpr (LANES == 4) first = first / 8 * 8 + interleaved(first % 8);
    const u32 mask_start = start(arguments.mask, iter, rows, 0);
#pragma unroll 1
    for (; first < count; first += COPIES * step) {
      Token tokens[COPIES];
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const u32 index = first + i * step;
        u32 row = IS_SEQUENCE ? 0 : __umulhi(index, arguments.per_row);
        const u32 rest = index - row * plane;
        u32 y = strip.middle.EXISTS ? __umulhi(rest, arguments.per_width) : 0;
        const u32 x = rest - y * width;
        row += strip.rows.to_grid(rows.first + row);
        y += strip.middle.to_grid(strip.staged_middle.first + y);
        const bool exists = (x < real_columns) & (rows.first + row < strip.rows.length) &
                            (strip.staged_middle.first + y < strip.middle.length);
        const u32 record = wrapped(free + index * RECORD_BYTES, arguments.buffer_bytes);
        Token& token = tokens[i];
        token = {
            {row, y, x + strip.columns.to_grid(columns.first + x)}, record, index < count, exists};
        if constexpr (HIDES_KEYS) {
          token.exists =
              (token.predicate & exists) && tensors.mask[token.offset(arguments.mask, mask_start)];
        } else {
          copy(token);
        }
      }
      // The mask's loads overlap only if they all come before the first copy.
#pragma unroll
      for (int i = 0; i < COPIES * HIDES_KEYS; ++i) copy(tokens[i]);
    }
  }

  // The offset of the first token of these rows, plus `extra`.
  __device__ u32 start(const Strides& strides, const Iteration& iter, Range rows, u32 extra) const {
    const u32 fixed = strip.origin(strides, strip.staged_head(iter)) + extra +
                      strip.staged_middle.first * strides.position[MIDDLE] +
                      strip.staged_columns.first * strides.position[COLUMNS];
    return fixed + iter.image * strides.batch + rows.first * strides.position[ROWS];
  }

  // All threads call this, and the first `threads` of them do it. In packed rows, 8 lanes take one
  // cache line after another.
  template <bool WITH_FIRST = true, bool WITH_SECOND = true>
  __device__ void fetch(const Iteration& iter, Range rows, u32 threads) {
    if constexpr (IS_WIDE && WITH_FIRST && WITH_SECOND) {
      if (Strip::piece(iter) < 0) return fetch<true, false>(iter, rows, threads);
      return fetch<false, true>(iter, rows, threads);
    }
    constexpr bool PACKED = FIRST_PACKED && SECOND_PACKED;
    // A token of 192 bytes takes 16 lanes. In three requests, its sectors would be fetched twice.
    constexpr int LINE_BYTES = TOKEN_BYTES == 192            ? 256
                               : PACKED && TOKEN_BYTES > 128 ? 128
                                                             : TOKEN_BYTES;
    constexpr int LANES = LINE_BYTES / 16;
    constexpr int COPIES = !PACKED ? 1 : TOKEN_BYTES > LINE_BYTES && !HIDES_KEYS ? 2 : 4;
    const Arguments& arguments = strip.arguments;
    const Strides &a = OWNS_KEYS ? arguments.q : arguments.k, &saved = arguments.saved;
    const Strides& b = OWNS_KEYS ? arguments.grad : arguments.v;
    const u32 chunk = threadIdx.x % LANES;
    const u32 second_chunk = chunk + (IS_WIDE ? Strip::piece(iter) * TOKEN_BYTES / 16 : 0);
    const u32 first = start(a, iter, rows, First::offset_of(chunk));
    const u32 second = start(b, iter, rows, Second::offset_of(second_chunk));
    const u32 third = start(saved, iter, rows, SAVED_SCORES * chunk);
    each_token<LANES, COPIES>(iter, rows, threads, [&](Token token) {
      const u32 target = chunk_offset(token.record, chunk);
      if constexpr (WITH_FIRST) {
        const char* tensor = OWNS_KEYS ? tensors.q : tensors.k;
        copy<First, LINE_BYTES>(token, target + START<FIRST>, chunk, tensor, a, first);
      }
      if constexpr (WITH_SECOND) {
        const char* tensor = OWNS_KEYS ? tensors.grad : tensors.v;
        copy<Second, LINE_BYTES>(token, target + START<SECOND>, second_chunk, tensor, b, second);
      }
      if (HIDES_KEYS && token.predicate && chunk == 0) {
        shared_memory[spare_offset(token.record)] = token.exists;
      }
      if constexpr (OWNS_KEYS && SAVED_SCORES) {
#pragma unroll
        for (int i = 0; 16 * i < SAVED_BYTES; i += LANES) {
          token.predicate &= 16 * (i + chunk) < min(SPARE_BYTES, SAVED_BYTES);
          const u32 spare = spare_offset(token.record) + 16 * (i + chunk);
          cp_async_if<16>(token.predicate, shared_address(shared_memory) + spare,
                          element<char, 16>(tensors.saved, token.offset(saved, third + i)),
                          token.exists);
        }
      }
    });
    if constexpr (OWNS_KEYS && !SAVED_SCORES && !IS_WIDE) {
      each_token<1, 1>(iter, rows, threads, [&](const Token& token) {
        cp_async_if<8>(true, shared_address(shared_memory) + spare_offset(token.record),
                       element<float2>(tensors.saved, token.offset(saved, third)), token.exists);
      });
    }
    // Commit now, or the wait for this group would include the loads that follow.
    cp_async_commit();
    if constexpr (WITH_FIRST || IS_WIDE) free = after(free, rows.size());
  }

  template <class Source, int LINE_BYTES>
  __device__ static void copy(const Token& token, u32 target, u32 chunk, const char* tensor,
                              const Strides& strides, u32 first) {
    const u32 offset = token.offset(strides, first);
#pragma unroll
    for (int byte = 0; byte < TOKEN_BYTES; byte += LINE_BYTES) {
      Source::copy(token.predicate & (LINE_BYTES <= TOKEN_BYTES || chunk < TOKEN_BYTES / 16),
                   target + byte, tensor, strides, offset, chunk, byte, token.exists);
    }
  }
};
