// A warp's box, cut into panels of up to 32 octets: 8 columns through all of the box's rows, or a
// sequence's whole box. Also the logits of a panel, with their bias and their mask.
#pragma once
#include "feed.cuh"

// The relative position bias of the block's head, in shared memory behind the ring. Its index is
// `other - own`.
struct Bias {
  static constexpr int LINE = 2 * Axis<COLUMNS>::SIZE - 1, LINES = 2 * Axis<MIDDLE>::SIZE - 1;
  static constexpr int PLANE = LINES * LINE, ENTRIES = (2 * Axis<ROWS>::SIZE - 1) * PLANE;
  static constexpr int OCTET = IS_SEQUENCE ? 8 : PLANE;  // entries from one to the next
  // A run of octets shares one check of the bounds, and so reads unused entries at both ends.
  static constexpr int RUN = config::BIAS_RUN, MARGIN = (RUN - 1) * OCTET + 4;

  __device__ static float* table(const Arguments& arguments) {
    return reinterpret_cast<float*>(shared_memory + arguments.bias_start);
  }

  // For octets from -1 on. Pairs outside the window get any value.
  __device__ static float read(const Arguments& arguments, int entry, int octet, int side) {
    const int in_run = (octet + 1) % RUN;
    const u32 first = 4 * (entry + MARGIN) + 4 * (octet - in_run) * OCTET;
    const char* start = reinterpret_cast<const char*>(table(arguments) - MARGIN);
    const char* run = start + min(first, 4 * (MARGIN + ENTRIES - 1));
    return reinterpret_cast<const float*>(run)[in_run * OCTET + side * 4];
  }

  // By the whole block, before a barrier.
  __device__ static void stage(const Tensors& tensors, const Arguments& arguments, int head) {
    if constexpr (config::BIASED) {
#pragma unroll 2
      for (u32 i = threadIdx.x; i < ENTRIES; i += blockDim.x) {
        const char* entry =
            tensors.rpb + head * arguments.rpb_head + i / PLANE * arguments.rpb_axes[ROWS] +
            i / LINE % LINES * arguments.rpb_axes[MIDDLE] + i % LINE * arguments.rpb_axes[COLUMNS];
        table(arguments)[config::OWNS_KEYS ? ENTRIES - 1 - i : i] =
            load<1>(reinterpret_cast<const config::BiasType*>(entry))[0];
      }
    }
  }
};

struct Panel {
  Cursor cursor;
  u32 seen[4];  // by [2 half + side]: a bit for each octet
  int entry;    // of the bias, for this lane's first half and side in the first octet

  // Of the next N octets, but for the `late_scale`. All kernels round a logit alike, so that the
  // backward finds a huge one equal to its lse.
  template <int N>
  __device__ void make_logits(float (&scores)[N][4], const Arguments& arguments) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        float logit = scores[n][i];
        if constexpr (config::BIASED) {
          logit = fmaf(logit, arguments.scale, Bias::read(arguments, entry, n - i / 2, i % 2));
        } else if constexpr (!config::SCALES_LATE) {
          logit = __fmul_rn(logit, arguments.scale);
        }
        scores[n][i] = seen[i] >> n & 1 ? logit : -infinity();
      }
    }
  }

  template <int N>
  __device__ void advance() {
    cursor.advance<N>();
    entry += N * Bias::OCTET;
#pragma unroll
    for (u32& bits : seen) bits >>= N % 32;
  }
};

// With SCALES_LATE the scale is positive, and joins a later instruction.
__device__ inline float late_scale(const Arguments& arguments) {
  return config::SCALES_LATE ? arguments.scale : 1;
}

// e^(logit - lse). The difference comes first, as it is exact where it matters. For that, a late
// scale must be a power of two.
__device__ inline float weight(float logit, float lse, const Arguments& arguments) {
  return fast_exp2(fmaf(logit, late_scale(arguments), -lse) * float(LOG2_E));
}

// Of a warp that is busy.
struct Box {
  // These two hold for a box of keys.
  static constexpr int OCTETS = IS_SEQUENCE ? Axis<COLUMNS>::BOX / 8 : Axis<ROWS>::BOX;
  static constexpr int PANELS = IS_SEQUENCE ? 1 : Axis<MIDDLE>::BOX * Axis<COLUMNS>::BOX / 8;

  const Ring& ring;
  Span rows, middle, columns;
  u32 seen_rows[2];  // by each half

  __device__ explicit Box(const Ring& ring) : ring(ring) {
    const Strip& strip = ring.strip;
    const int* staged = strip.arguments.staged;
    rows = strip.rows.box(strip.rows.tile(ring.now.step), ring.now.rows.end);
    middle = strip.middle.box(strip.tile_middle, strip.staged_middle.first + staged[MIDDLE]);
    columns = strip.columns.box(strip.tile_column, strip.staged_columns.first + staged[COLUMNS]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Span down = strip.rows.reach(strip.own_row(ring.now, half));
      const u32 seen = IS_SEQUENCE ? ~0u : bits({down.first - rows.first, down.end - rows.first});
      seen_rows[half] = seen & all_if(strip.exists(ring.now, half));
    }
  }

  __device__ int octets() const { return IS_SEQUENCE ? columns.size() / 8 : rows.size(); }
  __device__ int panels() const { return IS_SEQUENCE ? 1 : middle.size() * across(); }

  __device__ Panel panel(u32 index) const {
    const Strip& strip = ring.strip;
    const int y = middle.first + (strip.middle.EXISTS ? index / across() : 0);
    const int x = columns.first + (strip.middle.EXISTS ? index % across() : index) * 8;
    const u32 first = ring.offset(rows.first, y, x) + strip.slice * SLICE_BYTES;
    Panel panel = {Cursor(first, strip.arguments)};
    panel.entry = Bias::ENTRIES / 2 + (rows.first - strip.own_row(ring.now, 0)) * Bias::PLANE +
                  (y - strip.own_middle()) * Bias::LINE + x + in_quad() - strip.own_column(0);
    const bool sees_line = strip.middle.reach(strip.own_middle()).holds(y);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = x + in_quad() + i % 2 * 4;
      const Span along = strip.columns.reach(strip.own_column(i / 2));
      const Span octets = {(along.first - column + 7) >> 3, (along.end - column + 7) >> 3};
      const u32 seen = IS_SEQUENCE ? bits(octets) : all_if(along.holds(column) & sees_line);
      panel.seen[i] = seen & seen_rows[i / 2];
    }
    return panel;
  }

 private:
  __device__ u32 across() const {
    return u32(config::OWNS_KEYS ? columns.size() : Axis<COLUMNS>::BOX) / 8;
  }

  __device__ static u32 all_if(bool condition) { return -u32(condition); }

  __device__ static u32 bits(Span span) {
    return __funnelshift_lc(0, ~0u, span.first) & ~__funnelshift_lc(0, ~0u, span.end);
  }
};
