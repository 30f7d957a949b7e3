// Hopper's wgmma multiplies 64 rows in registers by 8 to 96 rows in shared memory.
#pragma once

#include "cluster.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Tells the compiler that `x` is warp-uniform, which the inputs of a matrix descriptor must be.
__device__ inline unsigned uniform(unsigned x) { return __shfl_sync(kWholeWarp, x, 0); }

// Gives the low word of the matrix descriptor of rows in the 128-byte swizzle, in which row r keeps
// its 16-byte vector v at place v ^ r % 8. `first` is aligned to 1,024, and every 16 bytes add 1.
__device__ inline uint32_t swizzled_rows(const void* first) {
  return shared_address(first) >> 4 | 1 << 16;
}

// Keeps the compiler from moving a register's other uses to where an asynchronous wgmma owns it.
__device__ inline void pin(uint4& v) {
  asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)::"memory");
}

__device__ inline void pin(float4& v) {
  asm volatile("" : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)::"memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define HOPPER_ASM(...)
#endif

__device__ inline void begin_wgmmas() { HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }

__device__ inline void finish_wgmmas() {
  HOPPER_ASM("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" :: : "memory");
}

#define SUM(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define SUMS_8 SUM(0)
#define SUMS_16 SUMS_8, SUM(1)
#define SUMS_24 SUMS_16, SUM(2)
#define SUMS_32 SUMS_24, SUM(3)
#define SUMS_48 SUMS_32, SUM(4), SUM(5)
#define SUMS_64 SUMS_48, SUM(6), SUM(7)
#define SUMS_80 SUMS_64, SUM(8), SUM(9)
#define SUMS_96 SUMS_80, SUM(10), SUM(11)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_24 NAMES_16 ", %8, %9, %10, %11"
#define NAMES_32 NAMES_24 ", %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA(n, operands)                                                            \
  if constexpr (8 * kTiles == n) {                                                    \
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n \
               "}, " operands ", 1, 1, 1, 0;" : SUMS_##n : "r"(a.x),                  \
               "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor));                        \
  }

// A warp's `a` and each `c[i]` are laid out as for `mma`.
template <int kTiles>
__device__ inline void wgmma(float4 (&c)[kTiles], uint4 a, uint32_t b) {
  const uint64_t descriptor =
      b | 64ull << 32 | 1ull << 62;  // This adds the stride of 8 rows, and the swizzle.
  WGMMA(8, "{%4, %5, %6, %7}, %8")
  WGMMA(16, "{%8, %9, %10, %11}, %12")
  WGMMA(24, "{%12, %13, %14, %15}, %16")
  WGMMA(32, "{%16, %17, %18, %19}, %20")
  WGMMA(48, "{%24, %25, %26, %27}, %28")
  WGMMA(64, "{%32, %33, %34, %35}, %36")
  WGMMA(80, "{%40, %41, %42, %43}, %44")
  WGMMA(96, "{%48, %49, %50, %51}, %52")
}
