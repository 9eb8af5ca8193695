// Asynchronous warpgroup matrix products (`wgmma`), on operands that TMA put in shared memory. One
// instruction multiplies a 64 x K tile of A by an N x K tile of B, where K spans 32 bytes.
#pragma once
#include <rafters/ptx/mma.cuh>
#include <rafters/ptx/tma.cuh>
#include <rafters/ptx/wgmma_operands.cuh>

namespace rafters {

constexpr int WGMMA_K_BYTES = 32;

// An operand's matrix descriptor. In a K-major box, each row of 128 bytes runs along K. In an
// MN-major one (16-bit types only), a row holds 64 values of M or N, and the next 64 are in a box
// BOX_BYTES further on.
template <bool MN_MAJOR, int BOX_BYTES = 64 * SWIZZLE_BYTES>
struct SmemDescriptor {
  static constexpr bool IS_MN_MAJOR = MN_MAJOR;
  u32 address_over_16;

  __device__ explicit SmemDescriptor(u32 address) : address_over_16(address % (1 << 18) / 16) {}

  __device__ SmemDescriptor plus_bytes(u32 bytes) const {
    SmemDescriptor moved = *this;
    moved.address_over_16 += bytes / 16;
    return moved;
  }

  __device__ SmemDescriptor k_step(int index) const {
    return plus_bytes(index * (MN_MAJOR ? 16 * SWIZZLE_BYTES : WGMMA_K_BYTES));
  }

  __device__ u64 bits() const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * SWIZZLE_BYTES / 16) << 32;
    constexpr u32 NEXT_BOX = MN_MAJOR ? BOX_BYTES / 16 << 16 : 0;
    return SWIZZLE_128 | EIGHT_ROWS | address_over_16 + NEXT_BOX;
  }
};

// The same for a K-major operand that threads wrote, without a swizzle. Each 16 bytes of K are an
// array of all ROWS rows. With ROWS = 0, both halves of K read one array.
template <int ROWS>
struct UnswizzledDescriptor {
  static constexpr bool IS_MN_MAJOR = false;
  u32 address_over_16;

  __device__ explicit UnswizzledDescriptor(u32 address)
      : address_over_16(address % (1 << 18) / 16) {}

  __device__ UnswizzledDescriptor k_step(int index) const {
    UnswizzledDescriptor moved = *this;
    moved.address_over_16 += index * ROWS * WGMMA_K_BYTES / 16;
    return moved;
  }

  __device__ u64 bits() const {
    constexpr u64 EIGHT_ROWS = u64(8) << 32;
    return EIGHT_ROWS | address_over_16 + (ROWS << 16);
  }
};

// A thread's fragment of a 64 x N accumulator. Warp w holds rows 16 w to 16 w + 15. Value i of lane
// l is at row l / 4 + i / 2 % 2 * 8 of those, in column i / 4 * 8 + l % 4 * 2 + i % 2.
template <int N>
struct Accumulator {
  static constexpr int SIZE = N / 2;
  float values[SIZE];

  __device__ float& operator[](int i) { return values[i]; }

  // Keeps the compiler from moving arithmetic on the values across this point.
  __device__ void fence_operands() {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Must precede the first `wgmma`, and follow ordinary writes to an accumulator.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups but the last PENDING. Call `fence_operands` before reading them.
template <int PENDING>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define RAFTERS_WGMMA(TYPE, SHAPE, WIDTH, SIZE, OPERANDS, ...)                              \
  if constexpr (N == WIDTH && is_same<T, TYPE>) {                                           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #SIZE                                   \
                 ", 0;"                                                                     \
                 "wgmma.mma_async.sync.aligned.m64n" #WIDTH SHAPE " {" RAFTERS_NAMES_##SIZE \
                 "}, " OPERANDS "; }"                                                       \
                 : RAFTERS_VALUES_##SIZE                                                    \
                 : "r"(u32(accumulate)), __VA_ARGS__);                                      \
  }
#define RAFTERS_WGMMA_16BIT(...)                     \
  RAFTERS_WGMMA(f16, "k16.f32.f16.f16", __VA_ARGS__) \
  RAFTERS_WGMMA(bf16, "k16.f32.bf16.bf16", __VA_ARGS__)
#define RAFTERS_FROM_SHARED(WIDTH, SIZE, A, B, A_FLAG, B_FLAG, ...)                      \
  RAFTERS_WGMMA_16BIT(WIDTH, SIZE, A "," B ",p,1,1," A_FLAG "," B_FLAG, "l"(a.bits()),   \
                      "l"(b.bits()), "n"(int(A_MN_MAJOR)), "n"(int(B_MN_MAJOR)))         \
  RAFTERS_WGMMA(float, "k8.f32.tf32.tf32", WIDTH, SIZE, A "," B ",p,1,1", "l"(a.bits()), \
                "l"(b.bits()))
#define RAFTERS_FROM_REGISTERS(WIDTH, SIZE, A0, A1, A2, A3, B, B_FLAG)                             \
  RAFTERS_WGMMA_16BIT(WIDTH, SIZE, "{" A0 "," A1 "," A2 "," A3 "}," B ",p,1,1," B_FLAG, "r"(a[0]), \
                      "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(int(B_MN_MAJOR)))
#define RAFTERS_IS_N(WIDTH, ...) found |= n == WIDTH

__device__ constexpr bool is_supported_n(int n) {
  bool found = false;
  RAFTERS_EACH_N(RAFTERS_IS_N)
  return found;
}

// d = a b, plus d if `accumulate`. T is f16, bf16, or float for TF32. The sum is truncated.
template <class T, int N, bool A_MN_MAJOR, int BOX_A, bool B_MN_MAJOR, int BOX_B>
__device__ void wgmma(Accumulator<N>& d, SmemDescriptor<A_MN_MAJOR, BOX_A> a,
                      SmemDescriptor<B_MN_MAJOR, BOX_B> b, bool accumulate = true) {
  static_assert(is_supported_n(N), "each N needs a line in wgmma_operands.cuh");
  static_assert(sizeof(T) == 2 || !(A_MN_MAJOR || B_MN_MAJOR), "TF32 operands must be K-major");
  RAFTERS_EACH_N(RAFTERS_FROM_SHARED)
}

// The same for a 16-bit `a` in registers, as pairs in an accumulator's order. They must not change
// until `wgmma_wait`.
template <class T, int N, class Descriptor>
__device__ void wgmma(Accumulator<N>& d, const u32 (&a)[4], Descriptor b, bool accumulate = true) {
  constexpr bool B_MN_MAJOR = Descriptor::IS_MN_MAJOR;
  static_assert(is_supported_n(N) && sizeof(T) == 2);
  RAFTERS_EACH_N(RAFTERS_FROM_REGISTERS)
}

}  // namespace rafters
