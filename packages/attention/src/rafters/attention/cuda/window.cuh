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

// The keys that a query sees. `stride` neighbouring queries share a window, and at a border of the
// group's `length` positions it shifts inward.
__device__ inline Range keys_of(int query, const int& length, const int& size, const int& stride,
                                bool is_causal) {
  const int first_query = u32(query) / stride * stride;
  const int offset = is_causal ? stride - size : stride / 2 - size / 2;
  const int first = max(min(first_query + offset, length - size), 0);
  return {first, is_causal ? query + 1 : first + size};
}

// The inverse: the queries that see a key.
__device__ inline Range queries_of(int key, const int& length, int size, int stride,
                                   bool is_causal) {
  const auto round_down = [=](u32 query) -> int { return query / stride * stride; };
  const int reach = is_causal ? size : size / 2 - stride / 2 + stride;
  const int first = is_causal ? key : key < size ? 0 : round_down(key - size + reach);
  return {first, key >= length - size ? length : min(round_down(key + reach), length)};
}
