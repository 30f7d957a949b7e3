// The router's choice of a token's experts, by one block.
#pragma once

#include "cluster.cuh"

constexpr int kMaxExperts = 1024, kMaxTopK = 32;

// Top-k by threshold and rank. The k-th largest of the maxima of 32 sets of experts is a lower
// bound on the k-th largest score, and few scores pass it. A score's rank is the number that beat
// it, which a warp counts by ballot.
//
// Thread t of `kBlock` holds the vectors t, t + kBlock and so on, each of four experts.
template <int kBlock>
class TopK {
 public:
  static constexpr int kVectors = kMaxExperts / 4 / kBlock, kWarps = kBlock / 32;

  struct alignas(16) Shared {
    uint64_t candidates[kMaxExperts];  // Each is a key above the complement of its expert's id.
    float scores[kMaxExperts];
    uint32_t maxima[32], bounds[kWarps];
    int chosen[kMaxTopK], count;
  };

  __device__ static int vector(int i) { return threadIdx.x + i * kBlock; }

  // The bias is a weight, so this may run before the logits are ready.
  __device__ TopK(Shared& shared, const View<float, 1>& bias)
      : shared_(shared), experts_(bias.size[0]) {
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i)
      bias_[i] = expert(i) < experts_ ? *bias.at(expert(i)) : 0;
    if (threadIdx.x == 0) shared.count = 0;
  }

  __device__ bool holds(int i) const { return 4 * vector(i) < experts_; }

  // It ends with a barrier, after which the whole block has its logits.
  __device__ void score(const uint4 (&logits)[kVectors]) {
    constexpr int kLanes = kWarps;  // These neighbouring lanes hold one set.
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      const float logit = reinterpret_cast<const float*>(logits)[i];
      const float score = reciprocal(1 + expf(-logit));  // Torch's formula keeps near-ties alike.
      shared_.scores[expert(i)] = score;
      keys_[i] = expert(i) < experts_ ? sortable(score + bias_[i]) : 0;
      best = max(best, keys_[i]);
    }
    for (int step = kLanes / 2; step; step /= 2) {
      best = max(best, __shfl_xor_sync(kWholeWarp, best, step));
    }
    if (threadIdx.x % kLanes == 0) shared_.maxima[threadIdx.x / kLanes] = best;
    __syncthreads();
  }

  // Fills `chosen`, best first. A row of padding chooses the id -1.
  __device__ void choose(int top_k, bool padding) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint32_t own = shared_.maxima[lane];
    uint32_t bound = 1;
#pragma unroll
    for (int i = 0; i < 32 / kWarps; ++i) {
      const uint32_t best = shared_.maxima[i * kWarps + warp];
      if (__popc(__ballot_sync(kWholeWarp, own >= best)) >= top_k) bound = max(bound, best);
    }
    if (lane == 0) shared_.bounds[warp] = bound;
    __syncthreads();

    uint32_t threshold = 1;
    int passing = 0, place = 0;
    for (const uint32_t other : shared_.bounds) threshold = max(threshold, other);
    for (const uint32_t key : keys_) passing += key >= threshold;
    // Few lanes have a candidate, so the prefix sum that `atomicAdd` compiles to would not pay.
    if (passing) {
      asm volatile("atom.shared.add.u32 %0, [%1], %2;"
                   : "=r"(place)
                   : "r"(shared_address(&shared_.count)), "r"(passing)
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      if (keys_[i] < threshold) continue;
      shared_.candidates[place++] = uint64_t(keys_[i]) << 32 | ~uint32_t(expert(i));
    }
    __syncthreads();

    constexpr int kAtOnce = 4;
    const int count = shared_.count;
#pragma unroll 1
    for (int first = kAtOnce * warp; first < count; first += kAtOnce * kWarps) {
      uint64_t keys[kAtOnce];
      int ranks[kAtOnce] = {};
      for (int i = 0; i < kAtOnce; ++i) keys[i] = shared_.candidates[first + i];
#pragma unroll 1
      for (int start = 0; start < count; start += 32) {
        const uint64_t other = start + lane < count ? shared_.candidates[start + lane] : 0;
        for (int i = 0; i < kAtOnce; ++i)
          ranks[i] += __popc(__ballot_sync(kWholeWarp, other > keys[i]));
      }
      for (int i = 0; i < kAtOnce; ++i) {
        if (lane == 0 && first + i < count && ranks[i] < top_k)
          shared_.chosen[ranks[i]] = padding ? -1 : ~int(keys[i]);
      }
    }
    __syncthreads();
  }

  // Lane i of a warp gets the normalised weight of choice i.
  __device__ float weight(int top_k, float scale) const {
    const int lane = threadIdx.x % 32, id = lane < top_k ? shared_.chosen[lane] : -1;
    const float score = id >= 0 ? shared_.scores[id] : 0;
    return score / (lane_sum(score) + 1e-20f) * scale;
  }

  // One warp writes a token's ids and weights.
  __device__ void write(int top_k, float scale, int* ids, float* weights) const {
    const int lane = threadIdx.x % 32;
    const float own = weight(top_k, scale);
    pdl_wait();
    if (lane < top_k) ids[lane] = shared_.chosen[lane], weights[lane] = own;
  }

 private:
  __device__ static int expert(int i) { return 4 * vector(i / 4) + i % 4; }

  // This is a division's own Newton step. Its branch for huge divisors would make a thread's scores
  // wait for each other, so those are clamped.
  __device__ static float reciprocal(float x) {
    float y;
    x = x > 0x1p125f ? 0x1p125f : x;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return fmaf(y, fmaf(-x, y, 1), y);
  }

  // Maps a float to an unsigned key of the same order. The key 0 is below every score's.
  __device__ static uint32_t sortable(float x) {
    const uint32_t bits = __float_as_uint(x);
    return max(1u, bits >> 31 ? ~bits : bits | 0x80000000);
  }

  Shared& shared_;
  const int experts_;
  float bias_[4 * kVectors];
  uint32_t keys_[4 * kVectors];
};
