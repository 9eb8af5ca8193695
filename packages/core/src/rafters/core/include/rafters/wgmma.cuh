// Hopper's warpgroup products (`wgmma`), of operands that `<rafters/tma.cuh>` put in shared memory.
//
// An operand has lines (rows of A, columns of B) and a depth. One step multiplies 64 lines of A by
// N lines of B over 32 bytes of depth, and runs while the warpgroup goes on.
#pragma once
#include <rafters/tma.cuh>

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

#define RAFTERS_NAMES_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define RAFTERS_NAMES_64 RAFTERS_NAMES_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define RAFTERS_NAMES_128 RAFTERS_NAMES_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define RAFTERS_VALUES_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define RAFTERS_VALUES_16(i) \
  RAFTERS_VALUES_4(i), RAFTERS_VALUES_4(i + 4), RAFTERS_VALUES_4(i + 8), RAFTERS_VALUES_4(i + 12)
#define RAFTERS_VALUES_32(i) RAFTERS_VALUES_16(i), RAFTERS_VALUES_16(i + 16)
#define RAFTERS_VALUES_64(i) RAFTERS_VALUES_32(i), RAFTERS_VALUES_32(i + 32)
#define RAFTERS_VALUES_128(i) RAFTERS_VALUES_64(i), RAFTERS_VALUES_64(i + 64)
#define RAFTERS_STEP(COLUMNS, SIZE, TYPES, ADDS, OPERANDS)                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" \
               #COLUMNS TYPES " {" RAFTERS_NAMES_##SIZE "}, " OPERANDS "; }"                   \
               : RAFTERS_VALUES_##SIZE(0)                                                      \
               : "r"(u32(adds)), "l"(a.bits()), "l"(b.bits()), "n"(int(TA)), "n"(int(TB)))
#define RAFTERS_STEP_OF_WIDTH(COLUMNS, SIZE, ADDS, DESCRIPTORS, TRANSPOSES)                  \
  if constexpr (N == COLUMNS && is_same<T, f16>)                                             \
    RAFTERS_STEP(COLUMNS, SIZE, "k16.f32.f16.f16", ADDS, DESCRIPTORS ",p,1,1," TRANSPOSES);   \
  if constexpr (N == COLUMNS && is_same<T, bf16>)                                            \
    RAFTERS_STEP(COLUMNS, SIZE, "k16.f32.bf16.bf16", ADDS, DESCRIPTORS ",p,1,1," TRANSPOSES); \
  if constexpr (N == COLUMNS && is_same<T, float>)                                           \
    RAFTERS_STEP(COLUMNS, SIZE, "k8.f32.tf32.tf32", ADDS, DESCRIPTORS ",p,1,1")

// d = a b, plus d if `adds`. T is f16, bf16, or float for TF32. The sum is truncated, not rounded.
template <class T, int N, bool TA, int BOX_A, bool TB, int BOX_B>
__device__ void multiply_step(Accumulator<N>& d, Descriptor<TA, BOX_A> a, Descriptor<TB, BOX_B> b,
                              bool adds = true) {
  static_assert(N == 64 || N == 128 || N == 256, "each width needs a line below");
  static_assert(sizeof(T) == 2 || !(TA || TB), "wgmma transposes 16-bit operands only");
  RAFTERS_STEP_OF_WIDTH(64, 32, "%32", "%33,%34", "%35,%36");
  RAFTERS_STEP_OF_WIDTH(128, 64, "%64", "%65,%66", "%67,%68");
  RAFTERS_STEP_OF_WIDTH(256, 128, "%128", "%129,%130", "%131,%132");
}

// Writes four 8 x 8 matrices of 16-bit values, laid out over the warp as an accumulator's are.
// Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(u32 address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

}  // namespace rafters
