// Ranks a token's groups and experts by 32-bit keys, of which the lowest is the best.
#pragma once
#include "../../cuda/sorting_network.cuh"
#include "token.cuh"

using Keys = OrderedKeys<float, true>;

// The key of a 16-bit logit leaves room for its expert. Any other winner's is looked up afterwards,
// which costs less than to sort 64 bits.
constexpr bool HOLDS_EXPERT = sizeof(T) == 2 && !HAS_BIAS;
constexpr u32 EXPERT_MASK = HOLDS_EXPERT ? 0x1fff : 0;

// Undoes `Keys::fast`.
__device__ inline float value_of(u32 key) {
  return __uint_as_float((int(key) < 0 ? key : key ^ 0x7fffffff) & ~EXPERT_MASK);
}

constexpr __device__ int padded(int count) { return count > 1 ? 2 * padded((count + 1) / 2) : 1; }

struct Ranking {
  static constexpr int NEEDED = K > GROUP_TOP ? K : GROUP_TOP;
  static constexpr int SORTED = padded(OWN < NEEDED ? OWN : NEEDED);
  const Token& token;
  u32 keys[OWN], sorted[padded(OWN)];  // the latter begins with the lowest SORTED

  __device__ Ranking(const Token& token, auto value) : token(token) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const u32 key = Keys::fast(value(i)) & ~EXPERT_MASK | (token.first + i) & EXPERT_MASK;
      keys[i] = token.has(i) ? key : NO_KEY;
    }
#pragma unroll
    for (int i = 0; i < padded(OWN); ++i) sorted[i] = i < OWN ? keys[i] : NO_KEY;
#pragma unroll
    for (int i = 0; i < OWN; i += SORTED) {
      sort<SORTED>(sorted + i);
      if (i) keep_lowest<SORTED>(sorted, sorted + i);
    }
  }

  __device__ u32 best() const {
    if constexpr (LANES == WARP) return __reduce_min_sync(FULL_MASK, sorted[0]);
    return warp_reduce<LANES>(sorted[0], [](u32 a, u32 b) { return min(a, b); });
  }

  __device__ void drop_groups() {
    constexpr int TOP = padded(GROUP_TOP);
    u32 top[TOP];
#pragma unroll
    for (int i = 0; i < TOP; ++i) top[i] = i < SORTED ? sorted[i] : NO_KEY;
#pragma unroll
    for (int distance = 1; distance < GROUP_LANES; distance *= 2) {
      u32 other[TOP];
#pragma unroll
      for (int i = 0; i < TOP; ++i) other[i] = __shfl_xor_sync(FULL_MASK, top[i], distance);
      keep_lowest<TOP>(top, other);
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < GROUP_TOP; ++i) {
      sum += HAS_BIAS || GROUP_TOP == 1 ? value_of(top[i]) : token.score(value_of(top[i]));
    }
    // The lanes of a group share the comparisons with the other groups.
    const u32 key = Keys::fast(sum);
    u32 ahead = 0;
#pragma unroll
    for (int first = 0; first < GROUPS; first += GROUP_LANES) {
      const int group = first + token.lane % GROUP_LANES;
      const u32 other = __shfl_sync(FULL_MASK, key, group * GROUP_LANES, LANES);
      ahead += group < GROUPS && make_entry(other, group) < make_entry(key, token.group);
    }
    if (warp_sum<GROUP_LANES>(ahead) >= KEPT_GROUPS) sorted[0] = NO_KEY;  // so it never moves on
  }

  // Their `logits` are the ranked values. Of lanes with equal heads, the first wins.
  __device__ Winners winners() {
    constexpr u32 TOKEN_LANES = FULL_MASK >> (WARP - LANES);
    const u32 own_bit = keep_in_register(1u << token.lane), through = 2 * own_bit - 1;
    Pick picks[SLOTS];
#pragma unroll
    for (int rank = 0; rank < K; ++rank) {
      const u32 key = best();
      bool has_won = sorted[0] == key;
      u32 lanes = 1;
      if constexpr (!HOLDS_EXPERT && LANES > 1) {
        lanes = __ballot_sync(FULL_MASK, has_won) >> (lane_index() - token.lane) & TOKEN_LANES;
        has_won = !((lanes & through) ^ own_bit);
      }
      if (rank % LANES == 0 || rank % LANES == token.lane) picks[rank / LANES] = {key, lanes};
#pragma unroll
      for (int i = 0; i < SORTED && i < K - 1 - rank; ++i) {
        if (has_won) sorted[i] = i + 1 < SORTED ? sorted[i + 1] : NO_KEY;
      }
    }
    Winners found;
    if constexpr (!HOLDS_EXPERT) look_up(picks, found.experts);
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      if constexpr (HOLDS_EXPERT) found.experts[s] = picks[s].key & EXPERT_MASK;
      found.logits[s] = Winners::rank(token, s) < K ? value_of(picks[s].key) : -infinity();
    }
    return found;
  }

 private:
  struct Pick {
    u32 key, lanes;  // those that had it at their head

    __device__ int winner() const { return __ffs(lanes) - 1; }
  };

  __device__ static u32 from_lane(u32 value, int lane) {
    return LANES > 1 ? __shfl_sync(FULL_MASK, value, lane, LANES) : value;
  }

  // A bit for each of the winning lane's experts that has the key.
  __device__ u32 matches_of(Pick pick) const {
    u32 matches = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      asm("{ .reg .pred p; setp.eq.u32 p, %1, %2; @p add.u32 %0, %0, %3; }"
          : "+r"(matches)
          : "r"(from_lane(keys[i], pick.winner())), "r"(pick.key), "r"(1u << i));
    }
    return matches;
  }

  // A lane's equal keys win in consecutive ranks, with equal picks. So a rank skips one match for
  // each equal pick before it. Round d of the loop compares it with the pick d ranks earlier.
  __device__ void look_up(const Pick (&picks)[SLOTS], int (&experts)[SLOTS]) const {
    u32 matches[SLOTS];
    Pick earlier[SLOTS];
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) matches[s] = matches_of(picks[s]), earlier[s] = picks[s];
    bool has_skipped;
#pragma unroll 1
    do {
      Pick wrapped = {0, 0};  // from the last lane of the slot before
      has_skipped = false;
#pragma unroll
      for (int s = 0; s < SLOTS; ++s) {
        const int lane = token.lane - 1;
        const Pick left = {from_lane(earlier[s].key, lane), from_lane(earlier[s].lanes, lane)};
        earlier[s] = token.lane ? left : wrapped, wrapped = left;
        if (Winners::rank(token, s) < K && earlier[s].key == picks[s].key &&
            earlier[s].lanes == picks[s].lanes) {
          matches[s] &= matches[s] - 1, has_skipped = true;
        }
      }
    } while (__any_sync(FULL_MASK, has_skipped));
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      experts[s] = Token::first_of(picks[s].winner()) + __ffs(matches[s]) - 1;
    }
  }
};
