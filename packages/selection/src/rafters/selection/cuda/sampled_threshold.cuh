// Estimates, from a sample, a threshold that a little more than k scores of a row will pass. A bad
// estimate costs time, but never the result.
//
// The row is cut into equal intervals, and the sample is a run of scores at a random offset in
// each. Only the better of each two neighbours is ranked. That halves the work, and it doubles the
// margin just where the sample says least: in rows whose neighbours are alike.
#pragma once
#include "filter.cuh"

constexpr u32 RUN = ONE_WAVE ? 32 : 64;  // short runs mislead less, and long ones suit DRAM
constexpr u32 MAX_RUNS = SAMPLES * THREADS * 4 / RUN;
constexpr u32 MIN_RUNS = 16;
constexpr u32 SPARSEST = 16;     // one run in this many, unless that makes fewer than MIN_RUNS
constexpr u32 UNSAMPLED = 1024;  // the longest row that is cheaper to take whole
constexpr u64 NO_THRESHOLD = u64(Keys::MAX) << 32 | ~0u;

// A thread's part of the sample.
class Sample {
 public:
  // Starts the loads of one run from each of `runs` intervals, which are `interval` runs long. A
  // thread makes up to SAMPLES loads of four scores.
  __device__ Sample(const Arguments& args, const Body& body, u32 runs, u32 interval)
      : quads(runs * RUN / 4), begin(body.begin), interval(interval) {
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      const Score* source = body.scores + offset(i) * score_stride(args);
#pragma unroll
      for (int j = 0; j < 4 / WIDTH; ++j) {
        packs[i][j] = ld_global<WIDTH>(source + j * score_stride(args));
      }
    }
  }

  // A threshold that `rank` to `rank + slack` of the sampled pairs pass, from one linear histogram.
  // NO_ENTRY if that is not precise enough.
  __device__ u64 linear_threshold(Select& select, u32 rank, u32 slack) const {
    Extremes own;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (has(i)) own.add(better(i, 0)), own.add(better(i, 2));
    }
    const SelectBins bins = own.bins(select);
    if (!bins.is_usable()) return select.sync(), NO_ENTRY;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      atomicAdd(&select.bin(bins(better(i, 0))), 1), atomicAdd(&select.bin(bins(better(i, 2))), 1);
    }
    const Bin bin = select.find_bin(rank);
    if (bin.before + bin.size > rank + slack) return NO_ENTRY;
    const auto edge = Pack<Score, 1>::filled(bins.score(bin.index + 0.5f));
    return make_entry(Keys::from_bits(edge.words[0]), ~0u);
  }

  // The same by radix selection, which works for any scores.
  __device__ u64 radix_threshold(Select& select, u32 rank, u32 slack, u32 last_column) const {
    KeyRange own = KeyRange::none();
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      if (!has(i)) continue;
      const auto key = [&](int j) { return Keys::from_bits(score(i, j).words[0]); };
      const u32 first = min(key(0), key(1)), second = min(key(2), key(3));
      const u32 column = begin + offset(i);
      own.add(first), own.add(second);
      reinterpret_cast<uint4*>(select.entries())[quad(i)] = {column, first, column + 2, second};
    }
    const u64 threshold = select.find_threshold(2 * quads, rank, slack, own, last_column);
    // At the worst key, such as a mask's -inf, both scores of a pair tie. So half as many columns
    // give the wanted count.
    const bool is_worst = key_of(threshold) == select.group_union(own).high;
    return threshold - (is_worst ? (column_of(threshold) - begin) / 2 : 0);
  }

 private:
  static constexpr int WIDTH = PACK == 1 ? 1 : 4;
  const u32 quads, begin, interval;
  Pack<Score, WIDTH> packs[SAMPLES][4 / WIDTH] = {};

  __device__ static u32 quad(int i) { return i * THREADS + Select::thread(); }
  __device__ bool has(int i) const { return quad(i) < quads; }

  __device__ u32 offset(int i) const {
    const u32 run = quad(i) / (RUN / 4);
    const u32 choice = __umulhi(hash(blockIdx.x / CLUSTER * MAX_RUNS + run), interval);
    return (run * interval + choice) * RUN + quad(i) % (RUN / 4) * 4;
  }

  __device__ Pack<Score, 1> score(int i, int j) const {
    return packs[i][j / WIDTH].element(j % WIDTH);
  }

  __device__ float better(int i, int j) const {
    const float a = score(i, j)[0], b = score(i, j + 1)[0];
    return LARGEST ? fmaxf(a, b) : fminf(a, b);
  }
};

// The margin is three standard deviations. Each further `attempt` lets four times as many scores
// pass, and in the end all.
__device__ inline u64 sampled_threshold(Select& select, const Arguments& args, const Body& body,
                                        int attempt) {
  if (body.length <= max(UNSAMPLED, args.k + args.k / 2)) return NO_THRESHOLD;
  const u32 all_runs = body.length / RUN;
  const u32 interval =
      max((all_runs + MAX_RUNS - 1) / MAX_RUNS, min(SPARSEST, all_runs / MIN_RUNS));
  const u32 runs = all_runs / interval, pairs = runs * RUN / 2;

  const float fraction = __fdividef(args.k, body.length);
  const float expected = pairs * fraction * (2 - fraction);
  const u32 rank = u32(expected + 3 * expected * rsqrtf(expected) + 16) << 2 * attempt;
  if (rank >= pairs) return NO_THRESHOLD;

  const Sample sample(args, body, runs, interval);
  const u64 threshold = sample.linear_threshold(select, rank, rank / 8);
  return threshold != NO_ENTRY ? threshold
                               : sample.radix_threshold(select, rank, rank / 8, args.width - 1);
}
