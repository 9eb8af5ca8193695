// The draws of reference.py. Each gives an entry to all threads of a block.
#pragma once
#include "filter.cuh"

// Finishes a draw that has found its chunk, among the entries through `last`.
__device__ inline u64 draw_in_chunk(SharedStorage& smem, const Row& row, const Found& chunk,
                                    u64 last, int attempt) {
  const u32 column = chunk.bin * CHUNK + 2 * threadIdx.x;
  const float logits[] = {row[column], row[column + 1]};
  const u64 entries[] = {entry_of(logits[0], column), entry_of(logits[1], column + 1)};
  const auto mass = [&](int i) { return entries[i] <= last ? row.mass(logits[i]) : 0; };
  // The chunk's mass was rounded otherwise than the sum of its tokens' masses is.
  const u64 unit = smem.settings.draw(chunk.total, attempt) - chunk.before;
  const Found token =
      smem.histogram.find({mass(0), mass(1)}, [&](u64 sum) { return min(unit, sum); });
  if (token.bin / 2 == threadIdx.x) smem.drawn = token.bin % 2 ? entries[1] : entries[0];
  __syncthreads();
  return smem.drawn;
}

__device__ inline u64 draw(SharedStorage& smem, const Row& row, const Kept& kept) {
  if (!kept.is_listed) {
    const auto unit_of = [&](u64 total) { return smem.settings.draw(total); };
    return draw_in_chunk(smem, row, smem.histogram.find(kept.chunk_masses, unit_of), kept.last, 0);
  }
  const OwnItem own(smem.list);
  const u32 column = own.entry & LAST_COLUMN;
  const auto is_kept = [&](u64 entry) { return entry <= kept.last; };
  const auto is_before = [&](u64 entry) {
    return is_kept(entry) && (u32(entry) & LAST_COLUMN) < column;
  };
  const u64 before = own.sum(is_before).mass(), unit = smem.settings.draw(kept.mass);
  if (own.leads && is_kept(own.entry) && before < unit && unit <= before + own.weights.mass()) {
    smem.drawn = own.entry;
  }
  __syncthreads();
  return smem.drawn;
}

// Top-p without its cut. A token is in the kept set if those ahead of it have less than top-p's
// mass, and else the next attempt draws among those. Gives NO_ENTRY if all attempts fail.
__device__ inline u64 draw_by_rejection(Selection& selection, BinPair chunk_masses) {
  SharedStorage& smem = selection.smem;
  u64 entry = NO_ENTRY, needed = 0;
#pragma unroll 1
  for (int attempt = 1;; ++attempt) {
    const auto unit_of = [&](u64 total) { return smem.settings.draw(total, attempt); };
    const Found chunk = smem.histogram.find(chunk_masses, unit_of);
    if (chunk.total < needed) return entry;
    if (attempt > ATTEMPTS) return NO_ENTRY;
    if (attempt == 1) needed = smem.settings.share_of(chunk.total);
    entry = draw_in_chunk(smem, selection.row, chunk, entry - 1, attempt);

    chunk_masses = selection.partition({entry, entry - 1}, -FLOAT_MAX);
  }
}
