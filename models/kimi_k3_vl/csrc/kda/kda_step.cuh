// What the kernels of KDA's generation steps share.
#pragma once

#include "common.cuh"

constexpr int kDim = 128, kTaps = 4;

// The planes of a verified row's record, each [heads * kDim]. Raw q, k and v come first.
enum Plane { kRecordedKey = 3, kRecordedDecay, kRecordedInnovation, kPlanes };

struct KdaStep {
  View<bf16, 2> projected, f_b, out;
  View<float, 2> conv;
  View<float, 1> decay_rate, dt_bias, norm;
  View<bf16, 3> windows;
  View<float, 4> state;
  View<int, 1> slots;
  float decay_bound, eps;

  KdaStep(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
          TensorView dt_bias, TensorView norm, float decay_bound, float eps, TensorView windows,
          TensorView state, TensorView slots, TensorView out)
      : decay_bound(decay_bound), eps(eps) {
    const int rows = out.size(0), heads = decay_rate.size(0), width = heads * kDim;
    this->projected = view<bf16>(projected, "projected", {rows, -1});
    this->f_b = view<bf16>(f_b, "f_b", {width, kDim});
    this->out = view<bf16>(out, "out", {rows, width});
    this->conv = view<float>(conv, "conv", {3 * width, kTaps});
    this->decay_rate = view<float>(decay_rate, "decay_rate", {heads}, 4);
    this->dt_bias = view<float>(dt_bias, "dt_bias", {width});
    this->norm = view<float>(norm, "norm", {kDim});
    this->windows = view<bf16>(windows, "the conv pool", {-1, 3 * width, kTaps - 1}, 2);
    this->state = view<float>(state, "the state pool", {-1, heads, kDim, kDim});
    this->slots = view<int>(slots, "slots", {-1}, 4);
    REQUIRE(projected.size(1) >= 4 * width + kDim + heads) << "projected is too narrow";
  }
};

__device__ inline float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

__device__ inline float4 decayed(float4 s, float4 decay) {
  return {s.x * decay.x, s.y * decay.y, s.z * decay.z, s.w * decay.w};
}

__device__ inline float4 moved(float4 s, float step, float4 key) {
  return {s.x + step * key.x, s.y + step * key.y, s.z + step * key.z, s.w + step * key.w};
}
