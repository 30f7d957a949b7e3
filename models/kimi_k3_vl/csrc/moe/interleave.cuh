// The order in which the grouped experts keep a row.
//
// In a unit of `ops/moe/mxfp4.py`, lane t multiplies elements 8t to 8t + 7 of a block, whereas a
// matrix instruction gives it pairs t, 4 + t, 8 + t and 12 + t. So rows are stored with the 4 × 4
// pairs of each block transposed, and the weights stay as the decode kernels read them.
#pragma once

#include "common.cuh"

// Four neighbouring lanes hold a block. The transposition is its own inverse.
__device__ inline uint4 interleaved(uint4 v) {
  auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = threadIdx.x & distance;
    const uint32_t theirs = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? theirs : low;
    high = upper ? high : theirs;
  };
  trade(v.x, v.y, 1);
  trade(v.z, v.w, 1);
  trade(v.x, v.z, 2);
  trade(v.y, v.w, 2);
  return v;
}

// Gives a thread to each 16 bytes of a row, with the tokens along x.
inline Grid row_grid(int tokens, int width) {
  REQUIRE(width % 32 == 0) << "a row must be whole blocks of 32";
  const int warps = ceil_div(width, 8 * 32), blocks = ceil_div(warps, 8);
  return {dim3(tokens, blocks), 32 * ceil_div(warps, blocks)};
}
