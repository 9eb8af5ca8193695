// Hopper's warpgroup products (`wgmma`), of operands that `<rafters/tma.cuh>` put in shared memory.
//
// An operand has lines (rows of A, columns of B) and a depth. One step multiplies 64 lines of A by
// N lines of B over 32 bytes of depth, and runs while the warpgroup goes on.
#pragma once
#include <rafters/tma.cuh>
#include <rafters/wgmma_widths.cuh>

namespace rafters {

constexpr int STEP_BYTES = 32;

// Tells `wgmma` where an operand lies. Normally each row of a box is one line. In a TRANSPOSED box
// (16-bit types only) each row holds 64 lines at one depth, and boxes lie BOX_BYTES apart.
template <bool TRANSPOSED, int BOX_BYTES = 64 * BOX_ROW_BYTES>
struct Descriptor {
  u32 address_over_16;

  __device__ explicit Descriptor(u32 address) : address_over_16(address % (1 << 18) / 16) {}

  __device__ Descriptor plus_bytes(u32 bytes) const {
    Descriptor moved = *this;
    moved.address_over_16 += bytes / 16;
    return moved;
  }

  __device__ Descriptor step(int index) const {
    return plus_bytes(index * (TRANSPOSED ? 16 * BOX_ROW_BYTES : STEP_BYTES));
  }

  __device__ u64 bits() const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * BOX_ROW_BYTES / 16) << 32;
    constexpr u32 NEXT_BOX = TRANSPOSED ? BOX_BYTES / 16 << 16 : 0;
    return SWIZZLE_128 | EIGHT_ROWS | address_over_16 + NEXT_BOX;
  }
};

// A thread's part of a 64 x N sum. Warp w holds rows 16 w to 16 w + 15. Value i of lane l is at
// row l / 4 + i / 2 % 2 * 8 of those, in column i / 4 * 8 + l % 4 * 2 + i % 2.
template <int N>
struct Accumulator {
  static constexpr int SIZE = N / 2;
  float values[SIZE];

  __device__ float& operator[](int i) { return values[i]; }

  // Keeps the compiler from moving arithmetic on the values across this point.
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Before the first step, and after ordinary writes to an accumulator.
__device__ inline void begin_steps() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of steps.
__device__ inline void commit_steps() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the last PENDING. Then `pin()` what they wrote, before reading it.
template <int PENDING>
__device__ void await_steps() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define RAFTERS_STEP(TYPE, SHAPE, COLUMNS, SIZE, OPERANDS, ...)                               \
  if constexpr (N == COLUMNS && is_same<T, TYPE>) {                                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #SIZE                                     \
                 ", 0;"                                                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #COLUMNS SHAPE " {" RAFTERS_NAMES_##SIZE \
                 "}, " OPERANDS "; }"                                                         \
                 : RAFTERS_VALUES_##SIZE                                                      \
                 : "r"(u32(adds)), __VA_ARGS__);                                              \
  }
#define RAFTERS_NARROW_STEP(...)                    \
  RAFTERS_STEP(f16, "k16.f32.f16.f16", __VA_ARGS__) \
  RAFTERS_STEP(bf16, "k16.f32.bf16.bf16", __VA_ARGS__)
#define RAFTERS_FROM_SHARED(COLUMNS, SIZE, A, B, A_FLAG, B_FLAG, ...)                     \
  RAFTERS_NARROW_STEP(COLUMNS, SIZE, A "," B ",p,1,1," A_FLAG "," B_FLAG, "l"(a.bits()),  \
                      "l"(b.bits()), "n"(int(TA)), "n"(int(TB)))                          \
  RAFTERS_STEP(float, "k8.f32.tf32.tf32", COLUMNS, SIZE, A "," B ",p,1,1", "l"(a.bits()), \
               "l"(b.bits()))
#define RAFTERS_FROM_REGISTERS(COLUMNS, SIZE, A0, A1, A2, A3, B, B_FLAG)                  \
  RAFTERS_NARROW_STEP(COLUMNS, SIZE, "{" A0 "," A1 "," A2 "," A3 "}," B ",p,1,1," B_FLAG, \
                      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(int(TB)))
#define RAFTERS_HAS_WIDTH(COLUMNS, ...) found |= columns == COLUMNS

__device__ constexpr bool has_width(int columns) {
  bool found = false;
  RAFTERS_EACH_WIDTH(RAFTERS_HAS_WIDTH)
  return found;
}

// d = a b, plus d if `adds`. T is f16, bf16, or float for TF32. The sum is truncated, not rounded.
template <class T, int N, bool TA, int BOX_A, bool TB, int BOX_B>
__device__ void multiply_step(Accumulator<N>& d, Descriptor<TA, BOX_A> a, Descriptor<TB, BOX_B> b,
                              bool adds = true) {
  static_assert(has_width(N), "each width needs a line in wgmma_widths.cuh");
  static_assert(sizeof(T) == 2 || !(TA || TB), "wgmma transposes 16-bit operands only");
  RAFTERS_EACH_WIDTH(RAFTERS_FROM_SHARED)
}

// The same for a 16-bit `a` in registers, as pairs in the order of a sum's values. They must not
// change until the step has ended.
template <class T, int N, bool TB, int BOX_B>
__device__ void multiply_step(Accumulator<N>& d, const u32 (&a)[4], Descriptor<TB, BOX_B> b,
                              bool adds = true) {
  static_assert(has_width(N) && sizeof(T) == 2);
  RAFTERS_EACH_WIDTH(RAFTERS_FROM_REGISTERS)
}

// Writes four 8 x 8 matrices of 16-bit values, laid out over the warp as an accumulator's are.
// Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace rafters
