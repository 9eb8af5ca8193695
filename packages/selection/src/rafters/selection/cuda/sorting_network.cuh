// Sorting networks on a thread's registers. Lengths are powers of two, and the order ascends.
#pragma once

template <class T>
__device__ __forceinline__ void compare_exchange(T& a, T& b) {
  const T low = a < b ? a : b, high = a < b ? b : a;
  a = low, b = high;
}

// Merges the two sorted halves of every STEP-th of N values.
template <int N, int STEP = 1, class T>
__device__ __forceinline__ void odd_even_merge(T* values) {
  if constexpr (2 * STEP < N) {
    odd_even_merge<N, 2 * STEP>(values);
    odd_even_merge<N, 2 * STEP>(values + STEP);
#pragma unroll
    for (int i = STEP; i + STEP < N; i += 2 * STEP) compare_exchange(values[i], values[i + STEP]);
  } else {
    compare_exchange(values[0], values[STEP]);
  }
}

// Batcher's odd-even mergesort.
template <int N, class T>
__device__ __forceinline__ void sort(T* values) {
  if constexpr (N > 1) {
    sort<N / 2>(values), sort<N / 2>(values + N / 2);
    odd_even_merge<N>(values);
  }
}

// Sorts values that rise and then fall, or a rotation of such.
template <int N, class T>
__device__ __forceinline__ void bitonic_merge(T* values) {
  if constexpr (N > 1) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) compare_exchange(values[i], values[i + N / 2]);
    bitonic_merge<N / 2>(values), bitonic_merge<N / 2>(values + N / 2);
  }
}

// Leaves the lowest N of two sorted lists in the first, sorted.
template <int N, class T>
__device__ __forceinline__ void keep_lowest(T* best, const T* other) {
#pragma unroll
  for (int i = 0; i < N; ++i) best[i] = min(best[i], other[N - 1 - i]);
  bitonic_merge<N>(best);
}
