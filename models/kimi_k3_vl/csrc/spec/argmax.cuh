// A rank's candidate for the argmax of a row whose vocabulary is split between ranks.
#pragma once

#include <climits>

#include "lamport.cuh"

struct Candidate {
  float logit = -INFINITY;
  int id = INT_MAX;

  // The id travels as a float, which is exact below 2^24.
  __device__ static Candidate from(uint4 v) { return {as_floats(v).x, int(as_floats(v).y)}; }

  __device__ uint4 sendable() const {
    return {logit == 0 ? 0 : __float_as_uint(logit), __float_as_uint(float(id)), 0, 0};
  }

  __device__ void meet(Candidate other) {
    if (other.logit > logit || (other.logit == logit && other.id < id)) *this = other;
  }

  // Every lane ends with the warp's best.
  __device__ void meet_warp() {
    for (int step = 16; step; step /= 2) {
      meet({__shfl_xor_sync(kWholeWarp, logit, step), __shfl_xor_sync(kWholeWarp, id, step)});
    }
  }
};
