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
#include "reader.cuh"
#include "shortcut.cuh"

constexpr u32 RUN = ONE_WAVE ? 32 : 64;  // short runs mislead less, and long ones suit DRAM
constexpr u32 MAX_RUNS = SAMPLES * THREADS * 4 / RUN;
constexpr u32 MIN_RUNS = 16;
constexpr u32 SPARSEST = 16;     // one run in this many, unless that makes fewer than MIN_RUNS
constexpr u32 UNSAMPLED = 1024;  // the longest row that is cheaper to take whole
constexpr u64 NO_CUT = u64(TOP) << 32 | ~0u;

__device__ inline u32 scrambled(u32 x) {
  x *= 0x9e3779b1u;
  return (x ^ x >> 15) * 0x85ebca6bu;
}

// A thread's part of the sample.
class Sample {
 public:
  // Starts the loads: of one run from each of `runs` stretches, which are `stretch` runs long.
  __device__ Sample(const Arguments& args, const Body& body, u32 runs, u32 stretch)
      : quads(runs * RUN / 4), begin(body.begin), stretch(stretch) {
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      const Score* source = body.scores + place(i) * score_stride(args);
#pragma unroll
      for (int j = 0; j < 4 / WIDTH; ++j) {
        packs[i][j] = load<WIDTH>(source + j * score_stride(args));
      }
    }
  }

  // A cut that `rank` to `rank + slack` of all pairs pass, or NO_ENTRY if it gives up.
  __device__ u64 quick_cut(Team& team, u32 rank, u32 slack) const {
    Extremes own;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (has(i)) own.add(better(i, 0)), own.add(better(i, 2));
    }
    const TeamScale scale = own.scale(team);
    if (!scale.is_usable()) return team.sync(), NO_ENTRY;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      atomicAdd(&team.bin(scale(better(i, 0))), 1), atomicAdd(&team.bin(scale(better(i, 2))), 1);
    }
    const Bin bin = locate(team, rank);
    if (bin.before + bin.size > rank + slack) return NO_ENTRY;
    const auto edge = Pack<Score, 1>::filled(scale.score(bin.index + 0.5f));
    return entry_of(key_of_bits(edge.words[0]), ~0u);
  }

  // The same for any scores.
  __device__ u64 cut(Team& team, u32 rank, u32 slack, u32 last_column) const {
    Span own;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      const auto key = [&](int j) { return key_of_bits(score(i, j).words[0]); };
      const u32 first = min(key(0), key(1)), second = min(key(2), key(3));
      const u32 column = begin + place(i);
      own.add(first), own.add(second);
      reinterpret_cast<uint4*>(team.entries())[quad(i)] = {column, first, column + 2, second};
    }
    const u64 cut = find_cut(team, 2 * quads, rank, slack, own, last_column);
    // At the worst key, such as a mask's, both scores of a pair tie. Half the columns then do.
    const bool is_worst = key_of(cut) == team.merged(own).high;
    return cut - (is_worst ? (column_of(cut) - begin) / 2 : 0);
  }

 private:
  static constexpr int WIDTH = PACK == 1 ? 1 : 4;
  const u32 quads, begin, stretch;
  Pack<Score, WIDTH> packs[SAMPLES][4 / WIDTH] = {};

  __device__ static u32 quad(int i) { return i * THREADS + Team::thread(); }
  __device__ bool has(int i) const { return quad(i) < quads; }

  __device__ u32 place(int i) const {
    const u32 run = quad(i) / (RUN / 4);
    const u32 chance = __umulhi(scrambled(blockIdx.x / CLUSTER * MAX_RUNS + run), stretch);
    return (run * stretch + chance) * RUN + quad(i) % (RUN / 4) * 4;
  }

  __device__ Pack<Score, 1> score(int i, int j) const {
    return packs[i][j / WIDTH].element(j % WIDTH);
  }

  __device__ float better(int i, int j) const {
    const float a = score(i, j)[0], b = score(i, j + 1)[0];
    return LARGEST ? fmaxf(a, b) : fminf(a, b);
  }
};

// Each `attempt` lets four times as many pass as the one before, and in the end all.
__device__ inline u64 guess_cut(Team& team, const Arguments& args, const Body& body, int attempt) {
  if (body.length <= max(UNSAMPLED, args.k + args.k / 2)) return NO_CUT;
  const u32 all_runs = body.length / RUN;
  const u32 stretch = max((all_runs + MAX_RUNS - 1) / MAX_RUNS, min(SPARSEST, all_runs / MIN_RUNS));
  const u32 runs = all_runs / stretch, pairs = runs * RUN / 2;

  const float share = __fdividef(args.k, body.length), expected = pairs * share * (2 - share);
  const u32 rank = u32(expected + 3 * expected * rsqrtf(expected) + 16) << 2 * attempt;
  if (rank >= pairs) return NO_CUT;

  const Sample sample(args, body, runs, stretch);
  const u64 cut = sample.quick_cut(team, rank, rank / 8);
  return cut != NO_ENTRY ? cut : sample.cut(team, rank, rank / 8, args.width - 1);
}
