// A short list of entries in any order, which a block ranks by comparing all pairs.
#pragma once
#include "histogram.cuh"

constexpr int LISTED = THREADS / 2;

// A count above a mass, so that one addition sums both.
struct Weights {
  static constexpr int MASS_BITS = 52;
  u64 bits;

  __device__ static Weights of_one(u64 mass) { return {1ull << MASS_BITS | mass}; }
  __device__ u64 count() const { return bits >> MASS_BITS; }
  __device__ u64 mass() const { return bits % (1ull << MASS_BITS); }
  __device__ u64 operator()(bool by_mass) const { return by_mass ? mass() : count(); }
};

struct alignas(16) Item {
  u64 entry;
  Weights weights;
};

struct List {
  Item items[LISTED];
  u32 size;  // beyond LISTED, the list has overflowed

  __device__ void append(Item item) {
    if (const u32 slot = atom_add_shared(&size, 1); slot < LISTED) items[slot] = item;
  }

  // Warp r appends the `source` list of block r.
  __device__ void gather(List& source) {
    if (warp_index() >= CLUSTER) return;
    const List& other = *in_block(warp_index(), &source);
    const u32 count = other.size;
    const Item first = other.items[lane_index()];
    for (u32 i = lane_index(); i < count; i += WARP) append(i < WARP ? first : other.items[i]);
  }
};

// A thread's item of a list, which 2, 4 or 8 neighbouring lanes share.
struct OwnItem : Item {
  const Item* items;
  u32 size, lanes;
  bool leads;  // it has an item, and is the first of those lanes

  __device__ explicit OwnItem(const List& list) : items(list.items), size(list.size) {
    const int shift = size <= THREADS / 8 ? 3 : size <= THREADS / 4 ? 2 : 1;
    const u32 index = threadIdx.x >> shift;
    lanes = 1 << shift, leads = index < size && threadIdx.x % lanes == 0;
    static_cast<Item&>(*this) = index < size ? items[index] : Item{};
  }

  // Over the items whose entry `passes`.
  __device__ Weights sum(auto passes) const {
    u64 bits = 0;
    if (warp_index() * WARP >= size * lanes) return {};
#pragma unroll 4
    for (u32 i = threadIdx.x & (lanes - 1); i < size; i += lanes) {
      const Item other = items[i];
      if (passes(other.entry)) bits += other.weights.bits;
    }
    for (u32 step = 1; step < lanes; step *= 2) bits += __shfl_xor_sync(FULL_MASK, bits, step);
    return {bits};
  }

  __device__ Weights ahead() const {
    return sum([&](u64 other) { return other < entry; });
  }
};
