// Reading the MXFP4 units that `ops/moe/mxfp4.py` lays out, with the masks of `dsl/mxfp4.py`.
#pragma once

#include "common.cuh"

constexpr int kUnitBytes = 544;
// A decoded code is 2^126 too small, and what multiplies it is made 2^100 too large. That leaves
// sums this much too small, and room for factors up to 2^27.
constexpr float kPrescale = 0x1p100, kPostscale = 0x1p26;

__device__ inline uint32_t prescaled(uint32_t pair) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x71807180));
  return pair;
}

// This is a lane's part of a unit: two words of codes for each of its two fragments, and a scale
// for each fragment's upper and lower rows.
struct Unit {
  uint4 codes;
  uint32_t scales;

  __device__ Unit(const uint8_t* place)
      : codes(reinterpret_cast<const uint4*>(place)[threadIdx.x % 32]),
        scales(reinterpret_cast<const uint32_t*>(place + 512)[threadIdx.x % 32 / 4]) {}
};

// A kernel takes this among its arguments. Multiplying by factors that the compiler cannot see
// moves left shifts from the busy logic unit to the multiplier.
struct Decoder {
  uint32_t shift4 = 1 << 4, shift6 = 1 << 6, shift7 = 1 << 7;

  // Turns a word of codes into an mma's A operand.
  __device__ uint4 operator()(uint32_t w) const {
    constexpr uint32_t kMask = 0x81c081c0;
    return {w & kMask, w * shift4 & kMask, __funnelshift_l(w, w, 10) & kMask,
            w * shift6 & 0x80c080c0 | w >> 2 & 0x01000100};
  }
};
