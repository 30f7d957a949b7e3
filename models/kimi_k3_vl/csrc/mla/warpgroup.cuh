// A warpgroup's asynchronous products over slabs, and the barriers between specialised warps.
//
// Without `kWgmma`, each warp computes the same fragments at once with ldmatrix and mma.sync. That
// is the form that Blackwell runs.
#pragma once

#include "mma.cuh"
#include "swizzle.cuh"
#include "wgmma.cuh"

constexpr int kWarpgroup = 128;

// Of a warpgroup's 64 rows, a thread holds this one and the one 8 below it.
__device__ inline int upper_row() {
  return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4;
}

// A named barrier completes when `threads` have reached them.
__device__ inline void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <class T, int kCount>
__device__ inline void pin_all(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// This is an operand in consecutive slabs of `kSlabBytes`. A product contracts 16 columns of its
// rows (K-major), or with `kTransposed` 16 rows of its columns (MN-major).
template <int kSlabBytes, bool kTransposed = false>
struct Slabs {
  uint32_t start;  // The shared address counts units of 16 bytes.

  __device__ static Slabs at(const void* place) { return {shared_address(place) / 16}; }

  // Returns the operand of the `k`-th product along the contracted axis.
  __device__ Slabs step(int k) const {
    return {start + (kTransposed ? k * kSlabRowBytes : k / 4 * (kSlabBytes / 16) + k % 4 * 2)};
  }

  // The leading offset steps between slabs, and the stride offset between groups of 8 rows.
  __device__ uint64_t descriptor() const {
    return uint64_t{1 << 30 | 64} << 32 | start + ((kTransposed ? kSlabBytes / 16 : 1) << 16);
  }

  // Loads this lane's part of an ldmatrix, whose row and vector are counted from `start`.
  __device__ uint4 load(int row, int vector, int offset = 0) const {
    const uint32_t address = 16 * (start & ~7) + swizzled(row, start % 8 + vector) + offset;
    return load_matrices<kTransposed>(static_cast<const bf16*>(__cvta_shared_to_generic(address)));
  }

  // Loads this warp's fragment of a first operand.
  __device__ uint4 fragment() const {
    return load(threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16);
  }
};

// A strip is a first operand of 64 rows by 16 columns, as two unswizzled columns of vectors.
struct Strip {
  uint32_t pairs[2][64][4];

  __device__ uint64_t descriptor() const {
    return uint64_t{8} << 32 | shared_address(this) / 16 + (sizeof(pairs[0]) / 16 << 16);
  }

  __device__ uint32_t& pair(int i) {
    return pairs[i / 2][upper_row() + i % 2 * 8][threadIdx.x % 4];
  }

  __device__ uint4 fragment() { return {pair(0), pair(1), pair(2), pair(3)}; }

  __device__ void store(uint4 v) { pair(0) = v.x, pair(1) = v.y, pair(2) = v.z, pair(3) = v.w; }
};

#define TILE(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define TILES_4(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)
#define TILES_8(i) TILES_4(i), TILES_4(i + 4)
#define TILES_16(i) TILES_8(i), TILES_8(i + 8)
#define TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FIRST_30 TEN() TEN(1) TEN(2)
#define REGISTERS_64 FIRST_30 "%30,%31"
#define REGISTERS_128 FIRST_30 TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63"
#define PRODUCT(n, accumulate, operands, transposes)                         \
  "{ .reg .pred p; setp.ne.b32 p, " accumulate                               \
  ", 0;"                                                                     \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" REGISTERS_##n \
      "}, " operands ", p, 1, 1, " transposes "; }"

template <bool kWgmma>
struct Products {
  // Comes between other writes of a product's registers and the product.
  __device__ static void begin() {
    if (kWgmma) begin_wgmmas();
  }

  __device__ static void commit() {
    if constexpr (kWgmma) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Waits until at most `kPending` of the committed groups still run.
  template <int kPending = 0>
  __device__ static void wait() {
    if constexpr (kWgmma)
      asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  // Multiplies 64 rows by 16 from registers. `a` and each `c[i]` are laid out as for `mma`.
  template <int kTiles, int kSlabBytes, bool kTransposed>
  __device__ static void multiply(float4 (&c)[kTiles], uint4 a, Slabs<kSlabBytes, kTransposed> b,
                                  bool accumulate = true) {
    if constexpr (!kWgmma) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < kTiles; i += 2) {
        const uint4 v = kTransposed
                            ? b.load(lane % 16, i % 8 + lane / 16, i / 8 * kSlabBytes)
                            : b.load(lane % 8 + lane / 16 * 8, lane / 8 % 2, 8 * i * kSlabRowBytes);
        if (!accumulate) c[i] = c[i + 1] = {};
        mma(c[i], a, v.x, v.y);
        mma(c[i + 1], a, v.z, v.w);
      }
    } else if constexpr (kTiles == 8) {
      asm volatile(PRODUCT(64, "%37", "{%32,%33,%34,%35}, %36", "%38")
                   : TILES_8(0)
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()),
                     "r"(int(accumulate)), "n"(int(kTransposed)));
    } else {
      static_assert(kTiles == 16);
      asm volatile(PRODUCT(128, "%69", "{%64,%65,%66,%67}, %68", "%70")
                   : TILES_16(0)
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor()),
                     "r"(int(accumulate)), "n"(int(kTransposed)));
    }
  }

  // Does the same with the first operand in shared memory too.
  template <int kTiles, class First, int kSlabBytes, bool kTransposed>
  __device__ static void multiply_shared(float4 (&c)[kTiles], First&& a,
                                         Slabs<kSlabBytes, kTransposed> b, bool accumulate = true) {
    if constexpr (!kWgmma) {
      multiply(c, a.fragment(), b, accumulate);
    } else if constexpr (kTiles == 8) {
      asm volatile(PRODUCT(64, "%34", "%32, %33", "0, %35")
                   : TILES_8(0)
                   : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(accumulate)),
                     "n"(int(kTransposed)));
    } else {
      static_assert(kTiles == 16);
      asm volatile(PRODUCT(128, "%66", "%64, %65", "0, %67")
                   : TILES_16(0)
                   : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(accumulate)),
                     "n"(int(kTransposed)));
    }
  }
};
