// Finds exactly what top-k, top-p and min-p keep of a row.
//
// The summary bounds the lowest logit that can stay, and only the groups that reach that are read
// again. If they hold few candidates, each block lists them and ranks them. Otherwise the cluster's
// histograms narrow down where top-k's count or top-p's mass is reached.
#pragma once
#include "bounds.cuh"

struct Kept {
  u64 last;  // entry
  BinPair chunk_masses;
  bool is_listed = false;  // all of it is in the list. Then it has a `mass`, and no `chunk_masses`.
  u64 mass;

  __device__ u64 total(SharedStorage& smem) const {
    return is_listed ? mass : smem.histogram.total(chunk_masses);
  }
};

// A list that is not empty, with the weights ahead of each item.
struct RankedList {
  SharedStorage& smem;
  const OwnItem own{smem.list};
  const Weights ahead = own.ahead();

  // The entry at which the weights reach `target`, or else the last, with the weights through it.
  __device__ Item prefix(bool by_mass, u64 target) const {
    const Weights through = {ahead.bits + own.weights.bits};
    if (own.leads && ahead(by_mass) < target &&
        (through(by_mass) >= target || through.count() == own.size)) {
      smem.prefixes[by_mass] = {own.entry, through};
    }
    __syncthreads();
    return smem.prefixes[by_mass];
  }
};

// `total` is the row's mass, if top-p is a share of that.
__device__ inline Kept filter_listed(SharedStorage& smem, u64 total, float min_p_floor) {
  const Settings& settings = smem.settings;
  const RankedList list = {smem};
  Item prefix = list.prefix(false, settings.k ? settings.k : LISTED);
  if (settings.has_top_p()) {
    const Item other = list.prefix(
        true, settings.share_of(settings.is_share_of_top_k() ? prefix.weights.mass() : total));
    if (other.entry < prefix.entry) prefix = other;
  }
  Kept kept = {prefix.entry, {}, true, prefix.weights.mass()};
  if (logit_of(kept.last) < min_p_floor) {
    kept.last = entry_of(min_p_floor, LAST_COLUMN);
    const bool is_kept = list.own.leads && list.own.entry <= kept.last;
    kept.mass = smem.histogram.total({is_kept ? list.own.weights.mass() : 0, 0});
  }
  return kept;
}

// Top-k and then top-p each list the entries around its cut. Min-p alone needs no such list.
__device__ inline Kept filter_by_histograms(Selection& selection, EntryRange all, u64 total,
                                            float min_p_floor) {
  SharedStorage& smem = selection.smem;
  const Settings& settings = smem.settings;
  Kept kept = {all.last};
#pragma unroll 1
  for (int by_mass = !settings.k; by_mass <= (settings.has_top_p() || !settings.k); ++by_mass) {
    const bool cuts = !by_mass || settings.has_top_p();
    const bool sums_top_k = !by_mass && settings.is_share_of_top_k();
    u64 target = by_mass ? settings.share_of(total) : settings.k;
    EntryRange range = {cuts ? all.first : kept.last + 1, kept.last};
    if (cuts) target -= selection.narrow(range, by_mass, target);
    kept.chunk_masses = selection.partition(range, sums_top_k ? -FLOAT_MAX : min_p_floor);
    // Both members are given: NVRTC 13.0 leaves out the implicit zero of a temporary `Item{last}`.
    Item prefix = {kept.last, {0}};
    if (smem.list.size) prefix = RankedList{smem}.prefix(by_mass, target);
    kept.last = prefix.entry;
    if (sums_top_k) total = prefix.weights.mass() + smem.histogram.total(kept.chunk_masses);
  }
  kept.last = min(kept.last, entry_of(min_p_floor, LAST_COLUMN));

  smem.chunk_masses.own() = kept.chunk_masses;
  __syncthreads();
  if (const OwnItem own(smem.list); own.leads && own.entry <= kept.last) {
    smem.chunk_masses.add((own.entry & LAST_COLUMN) / CHUNK, own.weights.mass());
  }
  __syncthreads();
  kept.chunk_masses = smem.chunk_masses.own();
  return kept;
}

__device__ inline Kept filter(Selection& selection, u64 total) {
  const Row& row = selection.row;
  const Settings& settings = selection.smem.settings;
  const float min_p_floor = floor_of_min_p(row, settings);
  float low = floor_of_settings(row, settings, total, min_p_floor);
  const bool has_small_k = settings.k && settings.k <= BUCKETS * 3 / 4;
  if (has_small_k) low = fmaxf(low, floor_of_top_k(selection));

  // If the cheap bounds leave too many candidates, a histogram of the groups gives a closer one.
  EntryRange all = {entry_of(row.row_max, 0), entry_of(low, LAST_COLUMN)};
  bool is_closest = !settings.k && !settings.has_top_p();
#pragma unroll 1
  for (bool may_fit = has_small_k || is_closest;; may_fit = is_closest = true) {
    if (may_fit && selection.list_all(all.low())) {
      return filter_listed(selection.smem, total, min_p_floor);
    }
    if (is_closest) return filter_by_histograms(selection, all, total, min_p_floor);
    all.last = last_needed(selection, all, !settings.k,
                           settings.k ? settings.k : settings.share_of(total));
  }
}
