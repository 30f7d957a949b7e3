// Conversions between bf16 and the E4M3 of an FP8 cache, whose scale is 1.
#pragma once

#include <cuda_fp8.h>

#include "paging.cuh"

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Values past ±448 saturate.
__device__ inline uint2 quantize(const Float8& v) {
  uint32_t pairs[4];
  for (int i = 0; i < 4; ++i) {
    pairs[i] = __nv_cvt_float2_to_fp8x2({v.x[2 * i], v.x[2 * i + 1]}, __NV_SATFINITE, __NV_E4M3);
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

// Converts two bytes of a word to bf16, exactly. Sign extension and a shift put the fields in
// place, and the product corrects the exponent's bias. Every code gives a finite value.
template <int kLow, int kHigh>
__device__ inline uint32_t dequantize(uint32_t word) {
  constexpr uint32_t kSelector = 0x8080 | kLow * 0x11 | kHigh * 0x1100, kTwoTo120 = 0x7b807b80;
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
  return multiply_pairs(pair * 16 & 0x87f087f0, kTwoTo120);
}

// Loads eight values of a cache's row, as bf16.
__device__ inline uint4 load8(const bf16* place) { return *reinterpret_cast<const uint4*>(place); }

__device__ inline uint4 load8(const e4m3* place) {
  const uint2 v = *reinterpret_cast<const uint2*>(place);
  return {dequantize<0, 1>(v.x), dequantize<2, 3>(v.x), dequantize<0, 1>(v.y),
          dequantize<2, 3>(v.y)};
}
