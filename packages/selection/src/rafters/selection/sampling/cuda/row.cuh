// The parameters of sample.cu, which launch.py fills, and one row's logits and settings.
#pragma once
#include <rafters/rows/keys.cuh>
#include <rafters/rows/layout.cuh>
#include <rafters/rows/partial.cuh>

// Those that a call lacks are null.
struct Tensors {
  const T* logits;
  const Temperature* temperature;
  const TopK* top_k;
  const TopP* top_p;
  const MinP* min_p;
  const Seed* seed;
  const Offset* offset;
  i64* tokens;
  float *logprob, *probs;
};

enum { LOGITS, TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED, OFFSET, STRIDED };

struct Arguments {
  i64 sizes[AXES];  // of the batch axes
  RowStrides<AXES> strides[STRIDED];
  i64 top_k, seed, offset;  // each setting holds for all rows if it has no tensor
  double temperature, top_p, min_p;
  u32 width;
};

// A row is cut into chunks, which a warp reads at once, and those into groups.
constexpr int GROUP = 32, CHUNK = WARP * GROUP;
constexpr int PACK = 16 / sizeof(T), GROUP_LANES = GROUP / PACK;

// An entry is a logit's key above its column. The best token has the lowest.
constexpr u32 COLUMN_BITS = 20, LAST_COLUMN = (1 << COLUMN_BITS) - 1;
using Keys = OrderedKeys<float, true>;

__device__ inline u64 entry_of(float logit, u32 column) {
  return u64(Keys::from_bits(__float_as_uint(logit))) << COLUMN_BITS | column;
}

__device__ inline float logit_of(u64 entry) {
  return __uint_as_float(Keys::to_bits(entry >> COLUMN_BITS));
}

// A mass is a token's share of the best one's chance, in fixed point. So sums of masses do not
// depend on their order. It is rounded up: only a chance of 0 has no mass.
constexpr float UNIT_MASS = 0x1p40f;
__device__ inline u64 to_mass(float share) { return __float2ull_ru(share * UNIT_MASS); }

// The first word of Philox4x32-10.
__device__ inline u32 philox(u64 seed, u64 offset, u32 attempt) {
  u32 c[] = {u32(offset), u32(offset >> 32), attempt, 0}, k[] = {u32(seed), u32(seed >> 32)};
#pragma unroll
  for (int round = 0; round < 10; ++round, k[0] += 0x9e3779b9, k[1] += 0xbb67ae85) {
    const u64 a = u64(c[0]) * 0xd2511f53, b = u64(c[2]) * 0xcd9e8d57;
    c[0] = u32(b >> 32) ^ c[1] ^ k[0], c[1] = b, c[2] = u32(a >> 32) ^ c[3] ^ k[1], c[3] = a;
  }
  return c[0];
}

// A row's, clamped. A greedy row becomes one with k = 1.
struct Settings {
  double temperature, top_p, min_p;
  float exp2_factor;               // as in `SoftmaxScale`
  u32 k;                           // 0 if it keeps every token
  u32 random_words[ATTEMPTS + 2];  // for the plain draw, for each attempt, and one to spare

  template <class U>
  __device__ static double real(const U* value) {
    if constexpr (is_same<U, double>) {
      return *value;
    } else {
      return ld_global<1>(value)[0];
    }
  }

  // One warp calls this.
  __device__ void load(const Tensors& t, const Arguments& args, u32 row) {
    const RowOffsets<STRIDED, 0> at(args, row);
    const double given =
        t.temperature ? real(t.temperature + at.offsets[TEMPERATURE]) : args.temperature;
    const double p = t.top_p ? real(t.top_p + at.offsets[TOP_P]) : args.top_p;
    const double least = t.min_p ? real(t.min_p + at.offsets[MIN_P]) : args.min_p;
    const i64 top_k = t.top_k ? t.top_k[at.offsets[TOP_K]] : args.top_k;
    const u64 seed = t.seed ? t.seed[at.offsets[SEED]] : args.seed + row * SEED_STEP;
    const u64 offset = t.offset ? t.offset[at.offsets[OFFSET]] : args.offset;
    if (lane_index() < ATTEMPTS + 2) {
      random_words[lane_index()] = philox(seed, offset, lane_index());
    }
    if (lane_index() > 0) return;
    temperature = given > 0 ? given : 1, top_p = p, min_p = least;
    k = given > 0 ? (top_k > 0 && top_k < args.width ? top_k : 0) : 1;
    exp2_factor = fminf(fmaxf(2 * LOG2_E / temperature, 0x1p-149f), FLOAT_MAX);
  }

  __device__ bool has_top_p() const { return top_p < 1; }
  __device__ bool has_min_p() const { return min_p > 0; }
  __device__ bool is_filtered() const { return k || has_top_p() || has_min_p(); }
  __device__ bool has_only_top_p() const { return has_top_p() && !k && !has_min_p(); }
  __device__ bool is_share_of_top_k() const { return !JOINT && k && has_top_p(); }
  __device__ bool needs_total() const {
    return !is_filtered() || (has_top_p() && !is_share_of_top_k());
  }

  // The least mass of the tokens that top-p keeps.
  __device__ u64 share_of(u64 total) const { return max(__double2ull_ru(top_p * total), 1ull); }

  // The unit of mass that is drawn, from 1.
  __device__ u64 draw(u64 total, int attempt = 0) const {
    return __umul64hi(total, u64(random_words[attempt]) << 32 | 1u << 31) + 1;
  }
};

struct Row {
  const T* logits;
  i64 stride;
  u32 width;
  float exp2_factor, row_max;

  __device__ u32 chunks() const { return (width + CHUNK - 1) / CHUNK; }

  // Columns beyond the row read as -inf.
  __device__ float operator[](u32 column) const {
    return column < width ? ld_global<1>(logits + column * stride)[0] : -infinity();
  }

  __device__ Pack<T, PACK> pack_at(u32 column) const {
    if constexpr (PACKED) {
      return column < width ? ld_global<PACK>(logits + column) : Pack<T, PACK>::filled(-infinity());
    } else {
      if (column + PACK <= width) return ld_global_strided<PACK>(logits + column * stride, stride);
      float values[PACK];
#pragma unroll
      for (int i = 0; i < PACK; ++i) values[i] = (*this)[column + i];
      return Pack<T, PACK>::from(values);
    }
  }

  // The base-2 logarithm of a logit's chance over that of `top`.
  __device__ float log2_share(float logit, float top) const {
    return SoftmaxScale<false>::half_difference(logit, top) * exp2_factor;
  }

  __device__ float share(float logit) const { return ex2_approx(log2_share(logit, row_max)); }
  __device__ u64 mass(float logit) const { return to_mass(share(logit)); }
};

__device__ inline u32 block_rank() { return blockIdx.x % CLUSTER; }
