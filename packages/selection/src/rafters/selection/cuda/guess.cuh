// A cut that a little more than k scores of a row will pass, from a sample of it. A bad guess costs
// time and never the result.
//
// The sample is runs of scores, each at a random place in its stretch of the row. It ranks only
// the better of each two neighbours. That halves the work, and it doubles the margin just where the
// sample says least: in rows whose neighbours are alike.
//
// Settings:
//   SAMPLES   the most loads of four scores that a thread makes
#pragma once
#include "cut.cuh"
#include "reader.cuh"

constexpr u32 RUN = ONE_WAVE ? 32 : 64;  // short runs mislead less, and long ones suit DRAM
constexpr u32 MAX_RUNS = SAMPLES * THREADS * 4 / RUN;
constexpr u32 MIN_RUNS = 16;
constexpr u32 SPARSEST = 16;  // one run in this many, unless that makes fewer than MIN_RUNS
constexpr u32 UNSAMPLED = 1024;  // the longest row that is cheaper to take whole
constexpr u64 NO_CUT = u64(TOP) << 32 | ~0u;

__device__ inline u32 scrambled(u32 x) {
  x *= 0x9e3779b1u;
  return (x ^ x >> 15) * 0x85ebca6bu;
}

// Each `attempt` lets four times as many pass as the one before, and in the end all.
__device__ inline u64 guess_cut(Team& team, const Arguments& args, const Body& body, int attempt) {
  if (body.length <= max(UNSAMPLED, args.k + args.k / 2)) return NO_CUT;
  const u32 all_runs = body.length / RUN;
  const u32 stretch = max((all_runs + MAX_RUNS - 1) / MAX_RUNS, min(SPARSEST, all_runs / MIN_RUNS));
  const u32 runs = all_runs / stretch, count = runs * RUN / 2;

  const float share = __fdividef(args.k, body.length), expected = count * share * (2 - share);
  const u32 rank = u32(expected + 3 * expected * rsqrtf(expected) + 16) << 2 * attempt;
  if (rank >= count) return NO_CUT;

  Pack<Score, PACK == 1 ? 1 : 4> samples[SAMPLES][PACK == 1 ? 4 : 1] = {};
  u32 places[SAMPLES];
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    const u32 quad = i * THREADS + team.thread(), run = quad / (RUN / 4);
    const u32 chance = __umulhi(scrambled(blockIdx.x / CLUSTER * MAX_RUNS + run), stretch);
    places[i] = (run * stretch + chance) * RUN + quad % (RUN / 4) * 4;
    if (run >= runs) continue;
#pragma unroll
    for (int j = 0; j < (PACK == 1 ? 4 : 1); ++j) {
      samples[i][j] = load<PACK == 1 ? 1 : 4>(body.scores + (places[i] + j) * score_stride(args));
    }
  }

  Span own;
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    const u32 quad = i * THREADS + team.thread(), column = body.begin + places[i];
    if (quad >= count / 2) continue;
    const auto key = [&](int j) {
      return key_of_bits(samples[i][PACK == 1 ? j : 0].element(PACK == 1 ? 0 : j).words[0]);
    };
    const u32 first = min(key(0), key(1)), second = min(key(2), key(3));
    own.add(first), own.add(second);
    reinterpret_cast<uint4*>(team.entries())[quad] = {column, first, column + 2, second};
  }
  return find_cut(team, count, rank, rank / 8, own, args.width - 1);
}
