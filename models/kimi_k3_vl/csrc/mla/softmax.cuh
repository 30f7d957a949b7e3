// The online softmax of flash attention, over the accumulators of a warp's 16 rows.
#pragma once

#include "common.cuh"

// A row's maximum starts finite, so that a row whose keys are all masked gets zeros and no NaN.
constexpr float kLowestScore = -1e30f;

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Takes the maximum over each aligned run of `kLanes` lanes.
template <int kLanes>
__device__ inline float lane_max(float x) {
  for (int step = kLanes / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

__device__ inline float inverse_or_zero(float sum) { return sum > 0 ? __fdividef(1, sum) : 0; }

// Lane 4g + t holds rows g and g + 8. Each `float2` here has a value for either.
template <int kTiles>
__device__ inline void scale_rows(float4 (&c)[kTiles], float2 factors) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    c[i] = {c[i].x * factors.x, c[i].y * factors.x, c[i].z * factors.y, c[i].w * factors.y};
  }
}

// Leaves each row its first `visible` columns.
template <int kTiles>
__device__ inline void mask_rows(float4 (&scores)[kTiles], int2 visible) {
  const int upper = visible.x - threadIdx.x % 4 * 2, lower = visible.y - threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    float4& s = scores[i];
    s = {8 * i < upper ? s.x : -INFINITY, 8 * i + 1 < upper ? s.y : -INFINITY,
         8 * i < lower ? s.z : -INFINITY, 8 * i + 1 < lower ? s.w : -INFINITY};
  }
}

struct alignas(16) OnlineSoftmax {
  float2 max{kLowestScore, kLowestScore};  // Scaled scores are in base 2.
  float2 sum{};                            // This covers only the lane's own columns.

  // Turns scores into weights, and returns the factors for what the rows have summed so far.
  template <int kTiles>
  __device__ float2 update(float4 (&scores)[kTiles], float scale) {
    float4 top = scores[0];
#pragma unroll
    for (int i = 1; i < kTiles; ++i) {
      const float4 s = scores[i];
      top = {fmaxf(top.x, s.x), fmaxf(top.y, s.y), fmaxf(top.z, s.z), fmaxf(top.w, s.w)};
    }
    const float2 factors =
        raise({scale * lane_max<4>(fmaxf(top.x, top.y)), scale * lane_max<4>(fmaxf(top.z, top.w))});
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      float4& s = scores[i];
      s = {fast_exp2(s.x * scale - max.x), fast_exp2(s.y * scale - max.x),
           fast_exp2(s.z * scale - max.y), fast_exp2(s.w * scale - max.y)};
      sum.x += s.x + s.y, sum.y += s.z + s.w;
    }
    return factors;
  }

  // Takes in other maxima, and returns the same factors.
  __device__ float2 raise(float2 other) {
    const float2 old = max;
    max = {fmaxf(old.x, other.x), fmaxf(old.y, other.y)};
    const float2 factors{fast_exp2(old.x - max.x), fast_exp2(old.y - max.y)};
    sum = {sum.x * factors.x, sum.y * factors.y};
    return factors;
  }

  __device__ float2 row_sums() const { return {lane_sum<4>(sum.x), lane_sum<4>(sum.y)}; }
};
