// A warp's box is cut into panels of up to 32 n-tiles: 8 columns through all of the box's rows, or
// a sequence's whole box. This file gives a panel's scores their bias and their mask.
#pragma once
#include "logits.cuh"
#include "own_tile.cuh"

// Reads the bias table along a panel. RUN n-tiles share one bounds check, and so may read unused
// entries beyond both ends.
struct PanelBias {
  static constexpr int N_TILE_STEP = IS_SEQUENCE ? 8 : Bias::PLANE;  // entries between two n-tiles
  static constexpr int RUN = BIAS_RUN, MARGIN = (RUN - 1) * N_TILE_STEP + 4;

  // `n_tile` may be -1. Pairs outside the window get an arbitrary value.
  __device__ static float read(const Arguments& arguments, int entry, int n_tile, int c) {
    const int in_run = (n_tile + 1) % RUN;
    const u32 first = 4 * (entry + MARGIN) + 4 * (n_tile - in_run) * N_TILE_STEP;
    const char* start = reinterpret_cast<const char*>(Bias::table(arguments) - MARGIN);
    const char* run = start + min(first, 4 * (MARGIN + Bias::ENTRIES - 1));
    return reinterpret_cast<const float*>(run)[in_run * N_TILE_STEP + c * 4];
  }
};

struct Panel {
  SmemIterator iterator;
  u32 visible[4];  // by [2 r + c], as the scores: a bit for each n-tile
  int entry;       // of the bias, for this lane's first score

  // Scales, biases and masks the next N n-tiles.
  template <int N>
  __device__ void make_logits(float (&scores)[N][4], const Arguments& arguments) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const float logit = logit_of(scores[n][i], arguments, [&] {
          return PanelBias::read(arguments, entry, n - i / 2, i % 2);
        });
        scores[n][i] = visible[i] >> n & 1 ? logit : -infinity();
      }
    }
  }

  template <int N>
  __device__ void advance() {
    iterator.advance<N>();
    entry += N * PanelBias::N_TILE_STEP;
#pragma unroll
    for (u32& bits : visible) bits >>= N % 32;
  }
};

// The box of staged tokens that a warp reads. Its tile must lie on the grid.
struct Box {
  // These two hold for a box of keys.
  static constexpr int N_TILES = IS_SEQUENCE ? Axis<COLUMNS>::BOX / 8 : Axis<ROWS>::BOX;
  static constexpr int PANELS = IS_SEQUENCE ? 1 : Axis<MIDDLE>::BOX * Axis<COLUMNS>::BOX / 8;

  const HaloBuffer& buffer;
  Range rows, middle, columns;
  u32 visible_rows[2];  // for each of the lane's two own tokens

  __device__ explicit Box(const HaloBuffer& buffer) : buffer(buffer) {
    const Strip& strip = buffer.strip;
    const int* staged = strip.arguments.staged;
    rows = strip.rows.box(strip.rows.tile(buffer.now.step), buffer.now.rows.end);
    middle = strip.middle.box(strip.tile_middle, strip.staged_middle.first + staged[MIDDLE]);
    columns = strip.columns.box(strip.tile_column, strip.staged_columns.first + staged[COLUMNS]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range down = strip.rows.window(strip.own_row(buffer.now, r));
      const u32 visible =
          IS_SEQUENCE ? ~0u : bits_of({down.first - rows.first, down.end - rows.first});
      visible_rows[r] = visible & all_if(strip.exists(buffer.now, r));
    }
  }

  __device__ int n_tiles() const { return IS_SEQUENCE ? columns.size() / 8 : rows.size(); }
  __device__ int panels() const { return IS_SEQUENCE ? 1 : middle.size() * across(); }

  // A panel's position along the middle axis, and its first column.
  __device__ int2 corner(u32 index) const {
    return {middle.first + (HAS_AXIS<MIDDLE> ? int(index / across()) : 0),
            columns.first + int(HAS_AXIS<MIDDLE> ? index % across() : index) * 8};
  }

  __device__ Panel panel(u32 index) const {
    Panel panel = unmasked_panel(index);
    if constexpr (MASKED && !OWNS_KEYS) hide_keys(panel);
    return panel;
  }

  // Without `key_mask`, so it reads nothing from the halo buffer.
  __device__ Panel unmasked_panel(u32 index) const {
    const Strip& strip = buffer.strip;
    const auto [y, x] = corner(index);
    const u32 first = buffer.offset(rows.first, y, x) + strip.d_split * SPLIT_BYTES;
    Panel panel = {SmemIterator(first, strip.arguments.row_bytes, strip.arguments.buffer_bytes)};
    panel.entry = Bias::ENTRIES / 2 + (rows.first - strip.own_row(buffer.now, 0)) * Bias::PLANE +
                  (y - strip.own_middle()) * Bias::WIDTH + x + quad_lane() - strip.own_column(0);
    const bool sees_middle = strip.middle.window(strip.own_middle()).contains(y);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = x + quad_lane() + i % 2 * 4;
      const Range along = strip.columns.window(strip.own_column(i / 2));
      const Range n_tiles = {(along.first - column + 7) >> 3, (along.end - column + 7) >> 3};
      const u32 visible =
          IS_SEQUENCE ? bits_of(n_tiles) : all_if(along.contains(column) & sees_middle);
      panel.visible[i] = visible & visible_rows[i / 2];
    }
    return panel;
  }

 private:
  // Each quad reads the flags of other n-tiles. Up to 16 of them, both columns' share a word.
  __device__ void hide_keys(Panel& panel) const {
    constexpr int WORDS = N_TILES <= 16 ? 1 : 2, SHIFT = WORDS == 1 ? 16 : 0;
    const SmemIterator& iterator = panel.iterator;
    const int to_flag = iterator.to_spare - buffer.strip.d_split * SPLIT_BYTES;
    u32 shown[WORDS] = {};
#pragma unroll
    for (int first = 0; first < N_TILES; first += 8) {
      const int n = min(first + quad_index(), N_TILES - 1);
      const char* flags = shared_memory + (iterator.after(iterator.direct, n) + to_flag);
#pragma unroll
      for (int c = 0; c < 2; ++c)
        shown[c % WORDS] |= u32(flags[c * 4 * RECORD_BYTES]) << (n + c * SHIFT);
    }
#pragma unroll
    for (int i = 0; i < 3 * WORDS; ++i) {
      shown[i % WORDS] |= __shfl_xor_sync(FULL_MASK, shown[i % WORDS], 4 << i / WORDS);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) panel.visible[i] &= shown[i % WORDS] >> i % 2 * SHIFT;
  }

  __device__ u32 across() const { return u32(OWNS_KEYS ? columns.size() : Axis<COLUMNS>::BOX) / 8; }

  __device__ static u32 all_if(bool condition) { return -u32(condition); }
};
