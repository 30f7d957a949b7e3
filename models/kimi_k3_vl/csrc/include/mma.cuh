// Warp-level matrix products on bf16.
#pragma once

#include "cluster.cuh"

template <bool kTransposed = false>
__device__ inline uint4 load_matrices(const bf16* row) {
  uint4 v;
  if (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return v;
}

// This is mma.m16n8k16. Lane 4g + t gets rows g and g + 8 of columns 2t and 2t + 1.
__device__ inline void mma(float4& c, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Transposes 8 × 8 elements, of which lane 4g + t holds columns 2t and 2t + 1 of row g.
__device__ inline uint32_t transposed(float low, float high) {
  uint32_t pair;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(pair)
               : "r"(pack_bf16(low, high)));
  return pair;
}
