// Groups a decode step's (token, choice) pairs by local expert, in one block. A group is one pass
// over an expert's weights, for up to 8 pairs: the columns of an mma.
#pragma once

#include "top_k.cuh"

constexpr int kThreads = kMaxExperts / 4, kGroup = 8, kMaxTiles = 4;

struct Groups {
  int first_local, locals;
  View<int, 1> experts;  // It holds the number of groups, and then each one's local expert.
  View<int, 2> pairs;    // It holds the pair in each column of each group, or -1.

  struct Shared {
    alignas(16) uint32_t per_expert[kMaxExperts];
    uint32_t in_use[kMaxTiles][kMaxExperts / 32];
    int warp_totals[kThreads / 32];

    // A barrier must follow.
    __device__ void clear() {
      reinterpret_cast<uint4*>(per_expert)[threadIdx.x] = {};
      if (threadIdx.x < 32 * kMaxTiles) in_use[threadIdx.x / 32][threadIdx.x % 32] = 0;
    }
  };

  __device__ void empty_columns() const {
    for (int i = threadIdx.x; i < 2 * pairs.size[0]; i += kThreads) {
      store16(pairs.data + 4 * i, {~0u, ~0u, ~0u, ~0u});
    }
  }

  // For up to `kTiles` tiles of 8 tokens, after `empty_columns`. With one tile a pair's column is
  // its token, which lets `experts_down` keep each token's sum in registers. With more, an expert's
  // pairs fill its levels of 8 columns in the order of their tokens, so that every run gives the
  // same sums. A group is a level of an expert, and its index is a prefix sum over the `in_use`
  // bitmap.
  template <int kTiles, class IdOf>
  __device__ void in_order(Shared& shared, int tokens, int top_k, IdOf id_of) const {
    const int lane = threadIdx.x % 32;
    unsigned local[kTiles];
    int token[kTiles], place[kTiles], group[kTiles] = {}, total = 0;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int pair = threadIdx.x + i * kThreads;
      token[i] = pair / top_k;
      place[i] = token[i];
      local[i] = token[i] < tokens ? id_of(pair) - first_local : ~0u;
    }
    if constexpr (kTiles > 1) {
      for (int i = 0; i < kTiles; ++i) {
        if (local[i] < locals) atomicOr(&shared.per_expert[local[i]], 1u << token[i]);
      }
      __syncthreads();
      for (int i = 0; i < kTiles; ++i) {
        if (local[i] >= locals) continue;
        place[i] = __popc(shared.per_expert[local[i]] & ((1u << token[i]) - 1));
      }
    }
    for (int i = 0; i < kTiles; ++i) {
      if (local[i] < locals)
        atomicOr(&shared.in_use[place[i] / kGroup][local[i] / 32], 1u << local[i] % 32);
    }
    __syncthreads();

#pragma unroll
    for (int each = 0; each < kTiles; ++each) {
      const uint32_t word = shared.in_use[each][lane];
      const int through = total + lane_prefix_sum(__popc(word));
      total = __shfl_sync(kWholeWarp, through, 31);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const int index = __shfl_sync(kWholeWarp, through, local[i] / 32) -
                          __popc(__shfl_sync(kWholeWarp, word, local[i] / 32) >> local[i] % 32);
        if (place[i] / kGroup == each) group[i] = index;
      }
    }
    if (threadIdx.x == 0) *experts.at(0) = total;
    for (int i = 0; i < kTiles; ++i) {
      if (local[i] >= locals) continue;
      *experts.at(1 + group[i]) = local[i];
      *pairs.at(group[i], place[i] % kGroup) = threadIdx.x + i * kThreads;
    }
  }

  // For more tokens: a counting sort by local expert, with each expert's run padded to whole
  // groups.
  __device__ void by_sorting(Shared& shared, const int* ids, int count) const {
    const int thread = threadIdx.x;
    // Calls `visit` with each local pair and its expert's counter, with four loads in flight.
    auto for_local_pairs = [&](auto visit) {
      for (int first = thread; first < count; first += 4 * kThreads) {
        unsigned local[4];
        for (int i = 0; i < 4; ++i) {
          const int pair = first + i * kThreads;
          local[i] = pair < count ? __ldcg(ids + pair) - first_local : ~0u;
        }
        for (int i = 0; i < 4; ++i) {
          if (local[i] < locals) visit(first + i * kThreads, &shared.per_expert[local[i]]);
        }
      }
    };
    for_local_pairs([](int, uint32_t* counter) { atomicAdd(counter, 1); });
    __syncthreads();

    int groups[4], own = 0;
    for (int i = 0; i < 4; ++i)
      own += groups[i] = ceil_div(shared.per_expert[4 * thread + i], kGroup);
    int end = lane_prefix_sum(own);
    if (thread % 32 == 31) shared.warp_totals[thread / 32] = end;
    __syncthreads();
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      end += warp < thread / 32 ? shared.warp_totals[warp] : 0;
    }
    if (thread == kThreads - 1) *experts.at(0) = end;
    for (int i = 0, next = end - own; i < 4; ++i) {
      shared.per_expert[4 * thread + i] = next * kGroup;
      for (const int stop = next + groups[i]; next < stop; ++next) {
        *experts.at(1 + next) = 4 * thread + i;
        for (int column : {0, 4}) store16(pairs.at(next, column), {~0u, ~0u, ~0u, ~0u});
      }
    }
    __syncthreads();
    for_local_pairs([&](int pair, uint32_t* counter) { pairs.data[atomicAdd(counter, 1)] = pair; });
  }
};
