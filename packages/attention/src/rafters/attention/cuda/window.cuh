// The window along one axis, as window.py defines it. Positions count within one dilation group.
#pragma once

struct Range {
  int first, end;

  __device__ int size() const { return end - first; }
  __device__ bool contains(int position) const { return u32(position - first) < u32(size()); }
};

// Takes the lowest digit off a mixed-radix number, such as a block's index.
__device__ inline int pop_digit(u32& number, u32 radix) {
  const u32 digit = number % radix;
  number /= radix;
  return digit;
}

__device__ inline int group_length(int axis_length, int group, u32 dilation) {
  return (axis_length - group + dilation - 1) / dilation;
}

// What the window does at the borders of axis `a`. By default it shifts inward. It is clipped where
// a group may be shorter than the window.
__device__ constexpr bool is_causal(int a) { return CAUSAL >> a & 1; }
__device__ constexpr bool wraps(int a) { return WRAP >> a & 1; }
__device__ constexpr bool is_clipped(int a) { return CLIPPED >> a & 1; }

// The keys that a query sees, among the group's `length` positions. `stride` neighbouring queries
// share a window. One that wraps runs on past the ends, by less than `length`.
__device__ inline Range keys_of(int query, const int& length, const int& size, const int& stride,
                                int a) {
  const int first_query = u32(query) / stride * stride;
  const int offset = is_causal(a) ? stride - size : stride / 2 - size / 2;
  if (wraps(a)) return {first_query + offset, first_query + offset + size};
  const int first = max(min(first_query + offset, length - size), 0);
  if (is_clipped(a)) return {first, min(first + size, length)};
  return {first, is_causal(a) ? query + 1 : first + size};
}

// The inverse: the queries that see a key.
__device__ inline Range queries_of(int key, const int& length, int size, int stride, int a) {
  const auto round_down = [=](u32 query) -> int { return query / stride * stride; };
  const int reach = is_causal(a) ? size : size / 2 - stride / 2 + stride;
  if (wraps(a)) {  // `length` is a multiple of the stride, and keeps the dividend positive
    return {round_down(u32(key) + reach + (length - size)) - length, round_down(key + reach)};
  }
  const int first = is_causal(a) ? key : key < size ? 0 : round_down(key - size + reach);
  return {first, key >= length - size ? length : min(round_down(key + reach), length)};
}

// What brings a halo's position onto the grid. It lies within `length` of it.
__device__ inline int wrap_offset(int position, int length, int a) {
  return !wraps(a) ? 0 : position < 0 ? length : position < length ? 0 : -length;
}
