// Loads, stores, atomics and `cp.async`. A `u32` address is one in shared memory.
#pragma once
#include <rafters/ptx/sync.cuh>

namespace rafters {

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Makes the compiler compute an address here, once. Otherwise it repeats the arithmetic under each
// predicated access, instead of adding constant offsets to one register.
template <class T>
__device__ T* keep_in_register(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ inline u32 keep_in_register(u32 address) {
  asm volatile("" : "+r"(address));
  return address;
}

// `source` is aligned to the pack's size. On Hopper, streaming and no-allocate hints slow a copy.
template <int N, class T>
__device__ Pack<T, N> ld_global(const T* source) {
  Pack<T, N> pack;
  u32* w = pack.words;
  if constexpr (pack.BYTES == 16) {
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(source));
  } else if constexpr (pack.BYTES == 8) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(source));
  } else if constexpr (pack.BYTES == 4) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(source));
  } else {
    static_assert(pack.BYTES == 2, "no kernel loads single bytes");
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(source));
  }
  return pack;
}

// A streaming (evict-first) load of 16 aligned bytes.
template <class T>
__device__ Pack<T, 16 / sizeof(T)> ld_global_cs(const T* source) {
  Pack<T, 16 / sizeof(T)> pack;
  u32* w = pack.words;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(source));
  return pack;
}

// Prefetches an aligned multiple of 16 bytes into L2. Unlike a load, this holds no line of L1.
__device__ inline void prefetch_l2_bulk(const void* source, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

// Prefetches the cache line at each lane's address.
__device__ inline void prefetch_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Loads element by element, at any alignment and any stride. Those past `count` are zeros.
template <int N, class T>
__device__ Pack<T, N> ld_global_strided(const T* source, i64 stride, int count = N) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const u32 bits = i < count ? ld_global<1>(source + i * stride).words[0] : 0;
    if constexpr (sizeof(T) == 4) {
      pack.words[i] = bits;
    } else {
      pack.words[i / 2] = i % 2 ? __byte_perm(pack.words[i / 2], bits, 0x5410) : bits;
    }
  }
  return pack;
}

// `target` is aligned to the pack's size.
template <class T, int N>
__device__ void st_global(T* target, const Pack<T, N>& pack) {
  const u32* w = pack.words;
  if constexpr (Pack<T, N>::BYTES == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(w[0]), "r"(w[1]),
                 "r"(w[2]), "r"(w[3]));
  } else if constexpr (Pack<T, N>::BYTES == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(w[0]), "r"(w[1]));
  } else if constexpr (Pack<T, N>::BYTES == 4) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(target), "r"(w[0]));
  } else if constexpr (Pack<T, N>::BYTES == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(target), "r"(w[0]));
  } else {
    asm volatile("st.global.u8 [%0], %1;" ::"l"(target), "r"(w[0]));
  }
}

// A predicated store of 4 bytes or more. A branch would end the basic block that ptxas schedules.
template <class T, int N>
__device__ void st_global_if(bool predicate, T* target, const Pack<T, N>& pack) {
#define RAFTERS_STORE(SHAPE, WORDS, ...)                                                      \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" SHAPE ".b32 [%1], " WORDS \
               "; }" ::"r"(u32(predicate)),                                                   \
               "l"(target), __VA_ARGS__)
  const u32* w = pack.words;
  if constexpr (Pack<T, N>::BYTES == 16) {
    RAFTERS_STORE(".v4", "{%2, %3, %4, %5}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else if constexpr (Pack<T, N>::BYTES == 8) {
    RAFTERS_STORE(".v2", "{%2, %3}", "r"(w[0]), "r"(w[1]));
  } else {
    static_assert(Pack<T, N>::BYTES == 4);
    RAFTERS_STORE("", "%2", "r"(w[0]));
  }
#undef RAFTERS_STORE
}

__device__ inline void st_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

__device__ inline void st_shared(u32 address, u64 value) {
  asm volatile("st.shared.b64 [%0], %1;" ::"r"(address), "l"(value) : "memory");
}

__device__ inline void st_shared(u32 address, const float (&x)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3])
               : "memory");
}

__device__ inline u64 ld_shared(u32 address) {
  u64 value;
  asm volatile("ld.shared.b64 %0, [%1];" : "=l"(value) : "r"(address) : "memory");
  return value;
}

// For one lane that adds on behalf of its warp. `atomicAdd` would aggregate over the warp again.
__device__ inline u32 atom_add_shared(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "r"(shared_address(counter)), "r"(amount)
               : "memory");
  return before;
}

// Adds 1, and returns the old value. The compiler would aggregate `atomicAdd` over the warp, and so
// wait for its result at once.
__device__ inline u32 atom_inc_global(u32* counter) {
  u32 before;
  asm volatile("atom.global.inc.u32 %0, [%1], 0xfffffffe;" : "=r"(before) : "l"(counter));
  return before;
}

// Starts a copy to shared memory that bypasses the registers. The same thread may read the pack
// after `cp_async_wait`, with no barrier.
template <int N, class T>
__device__ void cp_async(u32 address, const T* source) {
  constexpr int BYTES = Pack<T, N>::BYTES;
  static_assert(BYTES >= 4, "cp.async moves 4, 8 or 16 bytes");
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source), "n"(BYTES)
                 : "memory");
  }
}

// A predicated copy of 4, 8 or 16 bytes. It writes zeros unless the source `exists`. With 16, L2
// fetches the whole line.
template <int BYTES>
__device__ void cp_async_if(bool predicate, u32 address, const void* source, bool exists) {
#define RAFTERS_COPY(KIND)                                             \
  asm volatile(                                                        \
      "{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0;" \
      " @p cp.async." KIND " [%0], [%1], %4, q; }" ::"r"(address),     \
      "l"(source), "r"(u32(predicate)), "r"(u32(exists)), "n"(BYTES)   \
      : "memory")
  if constexpr (BYTES == 16) {
    RAFTERS_COPY("cg.shared.global.L2::128B");
  } else {
    RAFTERS_COPY("ca.shared.global");
  }
#undef RAFTERS_COPY
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the last PENDING.
template <int PENDING>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The two halves of a barrier in global memory. Writes before the first are seen after the second.
__device__ inline void red_add_release(u32* counter, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ inline u32 ld_acquire(const u32* source) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

// For a word that one block writes and others poll. It is the whole message, so no fence is needed.
__device__ inline void st_relaxed(u64* target, u64 value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

__device__ inline u64 ld_relaxed(const u64* source) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

}  // namespace rafters
