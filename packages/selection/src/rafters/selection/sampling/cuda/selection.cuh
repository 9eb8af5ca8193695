// Passes over the groups of a row that reach some logit, and radix selection by count or by mass.
// A cluster's blocks share a pass, and merge their results through distributed shared memory.
#pragma once
#include "list.cuh"

constexpr int BUCKETS = 128;  // see `floor_of_top_k`

struct SharedStorage {
  Histogram histogram;
  List list, own_list;  // the cluster's, and this block's part of it
  Item prefixes[2];     // by count and by mass: the last entry, and the weights through it
  alignas(16) float bucket_maxima[BUCKETS];
  float warp_floors[WARPS];
  u64 drawn;  // an entry
  Settings settings;
  u32 hit_count;
  union {
    ChunkPartial partials[BINS];
    Histogram chunk_masses;
  };
};

struct Selection {
  SharedStorage& smem;
  const Row& row;
  const float* group_maxima;
  u16* hits;                   // the groups to read
  bool is_being_read = false;  // by the other blocks

  __device__ u32 groups() const { return row.chunks() * WARP; }

  // Each block alone lists all entries from `low` up, if they fit.
  __device__ bool list_all(float low) {
    __syncthreads();
    if (threadIdx.x == 0) smem.hit_count = smem.list.size = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 group = threadIdx.x; group < groups(); group += THREADS) {
      if (group_maxima[group] >= low) hits[atom_add_shared(&smem.hit_count, 1)] = group;
    }
    __syncthreads();
    const u32 count = smem.hit_count;
    if (count > LISTED) return false;
#pragma unroll 1
    for (u32 i = threadIdx.x / GROUP_LANES; i < count; i += THREADS / GROUP_LANES) {
      const u32 column = hits[i] * GROUP + threadIdx.x % GROUP_LANES * PACK;
      each_between(row.pack_at(column), low, infinity(), [&](float logit, int place) {
        smem.list.append({entry_of(logit, column + place), Weights::of_one(row.mass(logit))});
      });
    }
    __syncthreads();
    return smem.list.size <= LISTED;
  }

  // Shrinks the range to at most LISTED entries, among which the weights' prefix sum reaches
  // `target`; or to none, just after it, if they fall short. Returns the weight before those.
  __device__ u64 narrow(EntryRange& range, bool by_mass, u64 target) {
    u64 before = 0;
    bool is_done = narrow_once<LogitBins>(range, by_mass, target, before);
    while (!is_done) is_done = narrow_once<EntryBins>(range, by_mass, target, before);
    return before;
  }

  // Lists the range's entries. Returns the chunks' masses of the entries before those, but for
  // logits below `least`.
  __device__ BinPair partition(EntryRange range, float least) {
    const float low = range.low();
    // Any logit above this is before the range, and counts.
    const float high = fmaxf(fmaxf(range.high(), low), least);
    List& list = CLUSTER > 1 ? smem.own_list : smem.list;
    for_each_batch(range, [&](const Batch& batch) {
      float sums[BATCH] = {};
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        if (j >= batch.size) continue;
        const Pack<T, PACK>& pack = batch.packs[j];
        float rest_max = -infinity();
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
          const float share = row.share(pack[i]);
          pack[i] > high ? sums[j] += share : rest_max = fmaxf(rest_max, pack[i]);
        }
        if (rest_max < low) continue;
        each_between(pack, low, high, [&](float logit, int place) {
          const u64 entry = entry_of(logit, batch.columns[j] + place);
          if (entry < range.first) {
            if (logit >= least) sums[j] += row.share(logit);
          } else if (entry <= range.last) {
            list.append({entry, Weights::of_one(row.mass(logit))});
          }
        });
      }
      float sum = warp_reduce_scatter(sums, [](float a, float b) { return a + b; });
      if constexpr (GROUP_LANES > BATCH) sum += __shfl_xor_sync(FULL_MASK, sum, BATCH);
      if (threadIdx.x % GROUP_LANES < BATCH && sum > 0) {
        const u32 group = hits[batch.first_hit + threadIdx.x % BATCH * STEP];
        smem.histogram.add(group / WARP, to_mass(sum));
      }
    });
    return merged(/*is_partition=*/true);
  }

  // Waits until no block reads this one's results any more. This must also precede an exit.
  __device__ void end_merge() {
    if constexpr (CLUSTER > 1) {
      if (is_being_read) cluster_arrive(), cluster_wait();
      is_being_read = false;
    }
  }

 private:
  static constexpr int BATCH = 4, STEP = THREADS / GROUP_LANES;

  // The packs that a thread loads at once, of the hits that lie STEP apart.
  struct Batch {
    Pack<T, PACK> packs[BATCH];
    u32 columns[BATCH], first_hit;
    int size;  // the same in all lanes. Those without a group have -inf.
  };

  // Calls `use(logit, place)` for those in a closed interval. They are few, so it loops.
  __device__ static void each_between(const Pack<T, PACK>& pack, float low, float high, auto use) {
    u32 left = 0;
#pragma unroll
    for (int i = 0; i < PACK; ++i) left |= (pack[i] <= high && pack[i] >= low) << i;
    for (; left; left &= left - 1) {
      const int place = __ffs(left) - 1;
      float logit = pack[0];
#pragma unroll
      for (int i = 1; i < PACK; ++i) logit = select(i == place, pack[i], logit);
      use(logit, place);
    }
  }

  // Lists this block's groups that reach the range, and returns how many they are. It also clears
  // the histogram and the lists.
  __device__ u32 begin_pass(EntryRange range) {
    end_merge();
    __syncthreads();
    if (threadIdx.x == 0) smem.hit_count = smem.list.size = smem.own_list.size = 0;
    smem.histogram.own() = {};
    __syncthreads();
    const u32 earlier_lanes = (1u << lane_index()) - 1;
    for (u32 chunk = Summary::first_chunk(); chunk < row.chunks(); chunk += WARPS * CLUSTER) {
      const u32 group = chunk * WARP + lane_index();
      const bool passes = range.reaches(group_maxima[group], group * GROUP);
      const u32 lanes = __ballot_sync(FULL_MASK, passes);
      if (!lanes) continue;
      const u32 first =
          warp_uniform(lane_index() ? 0 : atom_add_shared(&smem.hit_count, __popc(lanes)));
      if (passes) hits[first + __popc(lanes & earlier_lanes)] = group;
    }
    __syncthreads();
    return smem.hit_count;
  }

  template <class Bins>
  __device__ bool narrow_once(EntryRange& range, bool by_mass, u64 target, u64& before) {
    const Bins bins{range};
    for_each_batch(range, [&](const Batch& batch) {
#pragma unroll
      for (int j = 0; j < BATCH * PACK; j += 4) {
        if (j / PACK >= batch.size) continue;
        u32 indices[4];
        u64 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float logit = batch.packs[j / PACK][j % PACK + i];
          const u32 column = batch.columns[j / PACK] + j % PACK + i;
          const u64 weight = by_mass ? row.mass(logit) : 1;
          indices[i] = bins.bin_of(logit, column);
          weights[i] = bins.holds(logit, column) ? weight : 0;
        }
        smem.histogram.add(indices, weights);
      }
    });
    const Found found = smem.histogram.find(merged(), [&](u64) { return target - before; });
    before += found.before;
    if (found.bin == BINS) return range.first = range.last + 1, true;
    range = bins.entries_of(found.bin, row.width);
    // One less than the least mass, as `ex2.approx` need not be monotonic.
    const u64 least = by_mass ? max(row.mass(range.low()), 1ull) - 1 : 1;
    return found.weight <= LISTED * least || range.last - range.first < LISTED;
  }

  // A pass. A cluster's block has an SM to itself, and so registers to load a batch ahead.
  __device__ void for_each_batch(EntryRange range, auto use) {
    const u32 count = begin_pass(range);
    const auto load = [&](u32 first) {
      Batch batch;
      batch.first_hit = first + lane_index() / GROUP_LANES;
      batch.size = (count - first + STEP - 1) / STEP;
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const u32 i = batch.first_hit + j * STEP;
        batch.columns[j] =
            i < count ? hits[i] * GROUP + threadIdx.x % GROUP_LANES * PACK : row.width;
        batch.packs[j] = row.pack_at(batch.columns[j]);
      }
      return batch;
    };
    u32 first = warp_index() * WARP / GROUP_LANES;
    Batch next = CLUSTER > 1 ? load(first) : Batch{};
#pragma unroll 1
    for (; first < count; first += BATCH * STEP) {
      const Batch batch = CLUSTER > 1 ? next : load(first);
      if (CLUSTER > 1 && first + BATCH * STEP < count) next = load(first + BATCH * STEP);
      use(batch);
    }
  }

  // Ends a pass.
  __device__ BinPair merged(bool is_partition = false) {
    if constexpr (CLUSTER > 1) {
      cluster_sync();
      Histogram& histogram = smem.histogram;
      const BinPair sum =
          is_partition ? histogram.cluster_gather(row.chunks()) : histogram.cluster_sum();
      if (is_partition) smem.list.gather(smem.own_list);
      is_being_read = true;
      if (is_partition) __syncthreads();
      return sum;
    } else {
      __syncthreads();
      return smem.histogram.own();
    }
  }
};
