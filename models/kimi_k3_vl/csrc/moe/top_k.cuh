// The router's choice of a token's experts, by one block.
#pragma once

#include "common.cuh"

constexpr int kMaxExperts = 1024, kMaxTopK = 32;

// Top-k by threshold and rank. The k-th largest of the maxima of 32 sets of experts is a lower
// bound on the k-th largest score, and few scores pass it. Each of those counts the ones that beat
// it.
//
// Thread t of `kBlock` holds the vectors t, t + kBlock and so on, each of four experts.
template <int kBlock>
class TopK {
 public:
  static constexpr int kVectors = kMaxExperts / 4 / kBlock;

  struct Shared {
    uint64_t candidates[kMaxExperts];  // Each is a key above the complement of its expert's id.
    float scores[kMaxExperts];
    alignas(16) uint32_t maxima[32];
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
    constexpr int kLanes = kBlock / 32;  // These neighbouring lanes hold one set.
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      const float logit = reinterpret_cast<const float*>(logits)[i];
      const float score = 1 / (1 + expf(-logit));  // Torch's formula keeps near-ties alike.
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
    int at_least = 0, passing = 0;
    const uint32_t best = shared_.maxima[threadIdx.x % 32];
    for (const uint32_t other : shared_.maxima) at_least += other >= best;
    const uint32_t threshold =
        __reduce_max_sync(kWholeWarp, at_least >= top_k ? max(best, 1u) : 1u);
    for (const uint32_t key : keys_) passing += key >= threshold;
    int place = passing ? atomicAdd(&shared_.count, passing) : 0;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      if (keys_[i] < threshold) continue;
      shared_.candidates[place++] = uint64_t(keys_[i]) << 32 | ~uint32_t(expert(i));
    }
    __syncthreads();

    const int count = shared_.count;
    for (int candidate = threadIdx.x; candidate < count; candidate += kBlock) {
      const uint64_t key = shared_.candidates[candidate];
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += shared_.candidates[other] > key;
      if (rank < top_k) shared_.chosen[rank] = padding ? -1 : ~int(key);
    }
    __syncthreads();
  }

  // One warp writes a token's ids and normalised weights.
  __device__ void write(int top_k, float scale, int* ids, float* weights) const {
    const int lane = threadIdx.x % 32, id = lane < top_k ? shared_.chosen[lane] : -1;
    const float score = id >= 0 ? shared_.scores[id] : 0;
    const float weight = score / (lane_sum(score) + 1e-20f) * scale;
    pdl_wait();
    if (lane < top_k) ids[lane] = id, weights[lane] = weight;
  }

 private:
  __device__ static int expert(int i) { return 4 * vector(i / 4) + i % 4; }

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
