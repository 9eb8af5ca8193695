// Bounds on what the filters can keep, from the settings and from the groups' maxima.
#pragma once
#include "selection.cuh"

__device__ inline float floor_of_min_p(const Row& row, const Settings& settings) {
  if (!settings.has_min_p()) return -FLOAT_MAX;
  const double drop = settings.min_p < 1 ? settings.temperature * log(settings.min_p) : 0;
  return fmaxf(__double2float_ru(row.row_max + drop), -FLOAT_MAX);
}

// `total` is the row's mass, if top-p is a share of that. A share of the top k needs them all.
__device__ inline float floor_of_settings(const Row& row, const Settings& settings, u64 total,
                                          float min_p_floor) {
  float log_share = -88;  // below which a share is 0 in float32
  if (settings.is_share_of_top_k()) {
    min_p_floor = -FLOAT_MAX;
  } else if (settings.has_top_p()) {  // all columns at this share would be less than top-p drops
    const float dropped = fminf(1 - settings.top_p, 1) * (total / UNIT_MASS);
    log_share = __logf(__fdividef(0.9f * dropped, row.width));
  }
  const float temperature = __double2float_ru(settings.temperature);
  return fmaxf(__fmaf_rd(temperature, log_share, row.row_max), min_p_floor);
}

// The k-th highest of the maxima of BUCKETS sets of groups, by comparing all pairs.
__device__ inline float floor_of_top_k(const Selection& selection) {
  constexpr int LANES = THREADS / BUCKETS;
  SharedStorage& smem = selection.smem;
  float own = -infinity();
#pragma unroll 4
  for (u32 group = threadIdx.x; group < selection.groups(); group += THREADS) {
    own = fmaxf(own, selection.group_maxima[group]);
  }
  own = warp_max<LANES>(own);
  if (threadIdx.x % LANES == 0) smem.bucket_maxima[threadIdx.x / LANES] = own;
  __syncthreads();
  float higher = 0;
#pragma unroll
  for (int first = 0; first < BUCKETS; first += 4 * LANES) {
    const float* four = smem.bucket_maxima + first + threadIdx.x % LANES * 4;
    const auto others = *reinterpret_cast<const Pack<float, 4>*>(four);
#pragma unroll
    for (int i = 0; i < 4; ++i) higher += others[i] > own;
  }
  const float lowest = -warp_max(warp_sum<LANES>(higher) < smem.settings.k ? -own : -infinity());
  if (lane_index() == 0) smem.warp_floors[warp_index()] = lowest;
  __syncthreads();
  return -warp_max(-smem.warp_floors[lane_index() % WARPS]);
}

// One round of `last_needed`. A maximum counts as being in its group's last column.
__device__ Found find_among_groups(Selection& selection, auto bins, bool by_mass, u64 target) {
  Histogram& histogram = selection.smem.histogram;
  selection.end_merge();
  histogram.own() = {};
  __syncthreads();
  for (u32 group = threadIdx.x; group < selection.groups(); group += THREADS) {
    const float logit = selection.group_maxima[group];
    const u32 column = min((group + 1) * GROUP, selection.row.width) - 1;
    if (!bins.holds(logit, column)) continue;
    const u32 bin = bins.bin_of(logit, column);
    by_mass ? histogram.add(bin, selection.row.mass(logit)) : histogram.count(bin);
  }
  __syncthreads();
  return histogram.find(histogram.own(), [&](u64) { return target; });
}

// The entry of the range by which the groups' maxima alone have this much weight. Where many of
// those share a bin, as on a flat row, a count goes on to tell them apart.
__device__ inline u64 last_needed(Selection& selection, EntryRange range, bool by_mass,
                                  u64 target) {
  const LogitBins first_bins(range);
  Found found = find_among_groups(selection, first_bins, by_mass, target);
  if (found.bin == BINS) return range.last;
  range = first_bins.entries_of(found.bin, selection.row.width);
  while (!by_mass && found.weight > LISTED / 4) {
    const EntryBins bins = {range};
    found = find_among_groups(selection, bins, false, target -= found.before);
    range = bins.entries_of(found.bin, selection.row.width);
  }
  return range.last;
}
