// Both operands of a product in shared memory, as TMA leaves them: rows of 64 bf16 columns in the
// 128-byte swizzle, in which row r keeps its 16-byte vector v at place v ^ r % 8.
#pragma once

#include "mma.cuh"
#include "tensor_map.cuh"
#include "wgmma.cuh"

constexpr int kRowBytes = 128;

// Describes [heads, rows, columns], with any strides. A box is `box_rows` by 64 columns of a head.
inline CUtensorMap make_operand_map(const View<bf16, 3>& stack, int box_rows) {
  // torch gives an axis of one entry any stride, and TMA wants a multiple of 16 bytes.
  auto pitch = [&](int axis) {
    return cuuint64_t(stack.size[axis] > 1 ? 2 * stack.stride[axis] : 16);
  };
  const cuuint64_t sizes[] = {cuuint64_t(stack.size[2]), cuuint64_t(stack.size[1]),
                              cuuint64_t(stack.size[0])};
  const cuuint64_t strides[] = {pitch(1), pitch(0)};
  const cuuint32_t box[] = {kRowBytes / 2, cuuint32_t(box_rows), 1};
  return encode_tensor_map(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, stack.data, sizes, strides, box,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// TMA takes its operands from uniform registers, so the compiler needs to see that one lane issues.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// These three take an mbarrier's address in the shared window, which a loop can keep in a register.
__device__ inline void expect_bytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline bool has_completed(uint32_t barrier, int phase) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.b32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier), "r"(phase)
      : "memory");
  return done;
}

__device__ inline void await_phase(uint32_t barrier, int phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// Loads the `step`-th 64 columns. What lies outside the matrix is filled with zeros, and counts
// towards the mbarrier's bytes. What is `kReadOnce` leaves L2 first.
template <bool kReadOnce>
__device__ inline void load_box(uint32_t place, const CUtensorMap& map, int step, int row, int head,
                                uint32_t barrier) {
  constexpr uint64_t kEvictFirst = 0x12F0000000000000, kEvictNormal = 0x1000000000000000;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(place),
      "l"(&map), "r"(step * (kRowBytes / 2)), "r"(row), "r"(head), "r"(barrier),
      "l"(kReadOnce ? kEvictFirst : kEvictNormal)
      : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap& map, int step, int row, int head) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(step * (kRowBytes / 2)), "r"(row), "r"(head)
               : "memory");
}

#define WGMMA_SHARED(n, operands)                                                     \
  if constexpr (kTokens == n) {                                                       \
    HOPPER_ASM("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n \
               "}, " operands ", 1, 1, 1, 0, 0;" : SUMS_##n : "l"(a | kHighWord),     \
               "l"(b | kHighWord));                                                   \
  }

template <int kTokens>
__device__ inline void wgmma_shared(float4* c, uint32_t a, uint32_t b) {
  // The high word of a descriptor gives the stride between groups of 8 rows, and the swizzle.
  [[maybe_unused]] constexpr uint64_t kHighWord = 64ull << 32 | 1ull << 62;
  WGMMA_SHARED(16, "%8, %9")
  WGMMA_SHARED(32, "%16, %17")
  WGMMA_SHARED(64, "%32, %33")
}

// A warpgroup adds the product of 64 rows of `a` and all rows of `b`, over their 64 columns. Each
// `c[i]` is laid out as for `mma`. Without wgmma, each warp computes the same sums at once.
template <int kTiles>
__device__ inline void start_product(float4 (&c)[kTiles], uint32_t a, uint32_t b) {
  if constexpr (kHasWgmma) {
    constexpr int kAtOnce = kTiles < 8 ? kTiles : 8;
    // A descriptor's low word counts 16 bytes, without the bits that name a block of the cluster.
    const uint32_t rows = a >> 4 & 0x3FFF | 1 << 16, tokens = b >> 4 & 0x3FFF | 1 << 16;
    HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < kTiles; i += kAtOnce) {
        wgmma_shared<8 * kAtOnce>(c + i, rows + 2 * k, tokens + 2 * k + 8 * i * kRowBytes / 16);
      }
    }
    HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
  } else {
    const int lane = threadIdx.x % 32;
    auto load = [](uint32_t rows, int row, int vector) {
      const uint32_t place = rows + row * kRowBytes + 16 * (vector ^ row % 8);
      return load_matrices(static_cast<const bf16*>(__cvta_shared_to_generic(place)));
    };
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint4 rows = load(a, threadIdx.x % 128 / 32 * 16 + lane % 16, 2 * k + lane / 16);
#pragma unroll
      for (int i = 0; i < kTiles; i += 2) {
        const uint4 v = load(b, 8 * i + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2);
        mma(c[i], rows, v.x, v.y);
        mma(c[i + 1], rows, v.z, v.w);
      }
    }
  }
}

// After this, TMA may overwrite the operands of all but the last `kPending` products.
template <int kPending>
__device__ inline void await_products() {
  HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  if constexpr (!kHasWgmma) fence_refill();
}
