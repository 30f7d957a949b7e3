// The router's top-k choice, and for a decode step the grouping of the choices by expert.
//
// Block (token, 0) chooses a token's experts, and the blocks (token, 1...) gather its latent. One
// block then groups all tokens' choices by expert. Up to 8 tokens form one cluster, whose first
// block does that. With more tokens, the last block to finish does.
#include "cluster.cuh"
#include "lamport.cuh"

constexpr int kThreads = 256, kMaxExperts = 4 * kThreads, kMaxTopK = 32, kGroup = 8;

struct Arguments {
  Inbox inbox;
  View<float, 1> bias;
  float scale;
  int first_local, locals, latent_vectors;  // The last counts the latent in each rank's part.
  const int* real_rows;  // Later rows are padding. If it is null, all rows are real.
  View<int, 1> arrivals;
  View<bf16, 2> latent;
  View<int, 2> ids;
  View<float, 2> weights;
  View<int, 1> group_experts;
  View<int, 2> group_pairs;
};

struct Shared {
  uint64_t candidates[kMaxExperts];  // the biased score, then the complement of the id
  union {
    float scores[kMaxExperts];
    int places[kMaxExperts];
  };
  alignas(16) uint32_t maxima[32];
  uint32_t in_use[kMaxExperts / 32];  // a bit for each local expert
  float pairs[kGroup * kMaxTopK];     // the ids' bits, since `MBarrier::send` takes floats
  MBarrier barriers[1];
  int chosen[kMaxTopK], warp_totals[kThreads / 32], count;
};

// Maps a float to an unsigned integer of the same order. The key 0 is below every score's.
__device__ uint32_t sortable(float x) {
  const uint32_t bits = __float_as_uint(x);
  return max(1u, bits >> 31 ? ~bits : bits | 0x80000000);
}

__device__ void gather_latent(const Arguments& a, int token) {
  const int vector = (blockIdx.y - 1) * kThreads + threadIdx.x;
  a.inbox.open();
  if (4 * vector >= a.latent.size[1]) return;
  const float4 v =
      as_floats(a.inbox.take(token, vector / a.latent_vectors, vector % a.latent_vectors));
  pdl_wait();
  *reinterpret_cast<uint2*>(a.latent.at(token, 4 * vector)) = {pack_bf16(v.x, v.y),
                                                               pack_bf16(v.z, v.w)};
}

// Top-k by threshold and rank. The k-th largest of the maxima of 32 runs of experts is a lower
// bound on the k-th largest score, and few scores pass it. Each of those counts the ones that beat
// it. A row of padding chooses the id -1.
__device__ void choose(const Arguments& a, int token, Shared& shared) {
  const int thread = threadIdx.x, lane = thread % 32, experts = a.bias.size[0],
            top_k = a.ids.size[1];
  const int each = a.inbox.vectors() - a.latent_vectors;
  float bias[4];
  for (int i = 0; i < 4; ++i) bias[i] = 4 * thread + i < experts ? *a.bias.at(4 * thread + i) : 0;
  const bool padding = a.real_rows && token >= *a.real_rows;
  if (thread == 0) shared.count = 0;
  if (thread < 32) shared.in_use[thread] = 0;
  a.inbox.open();

  uint32_t keys[4] = {}, best = 0;
  if (4 * thread < experts) {
    const float4 v =
        as_floats(a.inbox.take(token, thread / each, a.latent_vectors + thread % each));
    const float logits[4] = {v.x, v.y, v.z, v.w};
    for (int i = 0; i < 4; ++i) {
      const float score = 1 / (1 + expf(-logits[i]));  // Torch's formula keeps near-ties alike.
      shared.scores[4 * thread + i] = score;
      if (4 * thread + i < experts) keys[i] = sortable(score + bias[i]);
      best = max(best, keys[i]);
    }
  }
  for (int step = 4; step; step /= 2) best = max(best, __shfl_xor_sync(kWholeWarp, best, step));
  if (thread % 8 == 0) shared.maxima[thread / 8] = best;
  __syncthreads();

  int at_least = 0;
  best = shared.maxima[lane];
  for (const uint32_t other : shared.maxima) at_least += other >= best;
  const uint32_t threshold = __reduce_max_sync(kWholeWarp, at_least >= top_k ? max(best, 1u) : 1u);
  int passing = 0;
  for (const uint32_t key : keys) passing += key >= threshold;
  int place = passing ? atomicAdd(&shared.count, passing) : 0;
  for (int i = 0; i < 4; ++i) {
    if (keys[i] >= threshold)
      shared.candidates[place++] = uint64_t(keys[i]) << 32 | ~uint32_t(4 * thread + i);
  }
  __syncthreads();

  const int count = shared.count;
  for (int candidate = thread; candidate < count; candidate += kThreads) {
    const uint64_t key = shared.candidates[candidate];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) rank += shared.candidates[other] > key;
    if (rank < top_k) shared.chosen[rank] = padding ? -1 : ~uint32_t(key);
  }
  __syncthreads();
}

// One warp writes the ids and the normalised weights. In a decode step it is the last one, since
// the first ones group the pairs.
__device__ void write_choice(const Arguments& a, int token, const Shared& shared) {
  const int lane = threadIdx.x % 32, top_k = a.ids.size[1];
  const int id = lane < top_k ? shared.chosen[lane] : -1;
  const float score = id >= 0 ? shared.scores[id] : 0;
  const float weight = score / (lane_sum(score) + 1e-20f) * a.scale;
  pdl_wait();
  if (lane < top_k) {
    *a.ids.at(token, lane) = id;
    *a.weights.at(token, lane) = weight;
  }
}

// Groups the pairs of up to 8 tokens, with a thread for each pair. An expert has one group, whose
// index is the number of lower experts in use: a prefix sum over the `in_use` bitmap.
__device__ void group_few(const Arguments& a, Shared& shared) {
  const int thread = threadIdx.x, top_k = a.ids.size[1], pairs = gridDim.x * top_k;
  pdl_wait();
  for (int i = thread; i < 2 * a.group_pairs.size[0]; i += kThreads) {
    store16(a.group_pairs.data + 4 * i, {~0u, ~0u, ~0u, ~0u});
  }
  if (gridDim.x > 1) shared.barriers[0].wait(0);
  const int id = gridDim.x > 1 ? __float_as_int(shared.pairs[thread]) : shared.chosen[thread % 32];
  const unsigned local = id - a.first_local;
  const bool mine = thread < pairs && local < a.locals;
  if (mine) atomicOr(&shared.in_use[local / 32], 1u << local % 32);
  __syncthreads();

  const uint32_t word = shared.in_use[thread % 32];
  const int through = lane_prefix_sum(__popc(word));
  const int group = __shfl_sync(kWholeWarp, through, local / 32) -
                    __popc(__shfl_sync(kWholeWarp, word, local / 32) >> local % 32);
  if (thread == 31) *a.group_experts.at(0) = through;
  if (mine) {
    *a.group_experts.at(1 + group) = local;
    *a.group_pairs.at(group, thread / top_k) = thread;
  }
}

// A counting sort of the pairs by local expert, with each expert's run padded to whole groups.
__device__ void group_many(const Arguments& a, Shared& shared) {
  const int thread = threadIdx.x, pairs = a.ids.size[0] * a.ids.size[1];
  // Calls `visit` with each local pair and its expert's place, with four loads in flight.
  auto for_local_pairs = [&](auto visit) {
    for (int first = thread; first < pairs; first += 4 * kThreads) {
      unsigned locals[4];
      for (int i = 0; i < 4; ++i) {
        const int pair = first + i * kThreads;
        locals[i] = pair < pairs ? __ldcg(a.ids.data + pair) - a.first_local : ~0u;
      }
      for (int i = 0; i < 4; ++i) {
        if (locals[i] < a.locals) visit(first + i * kThreads, &shared.places[locals[i]]);
      }
    }
  };
  for (int i = 0; i < 4; ++i) shared.places[4 * thread + i] = 0;
  __syncthreads();
  for_local_pairs([](int, int* place) { atomicAdd(place, 1); });
  __syncthreads();

  int groups[4], own = 0;
  for (int i = 0; i < 4; ++i) own += groups[i] = ceil_div(shared.places[4 * thread + i], kGroup);
  int end = lane_prefix_sum(own);
  if (thread % 32 == 31) shared.warp_totals[thread / 32] = end;
  __syncthreads();
  for (int warp = 0; warp < kThreads / 32; ++warp)
    end += warp < thread / 32 ? shared.warp_totals[warp] : 0;
  if (thread == kThreads - 1) *a.group_experts.at(0) = end;
  for (int i = 0, next = end - own; i < 4; ++i) {
    shared.places[4 * thread + i] = next * kGroup;
    for (const int stop = next + groups[i]; next < stop; ++next) {
      *a.group_experts.at(1 + next) = 4 * thread + i;
      for (int column : {0, 4}) store16(a.group_pairs.at(next, column), {~0u, ~0u, ~0u, ~0u});
    }
  }
  __syncthreads();
  for_local_pairs([&](int pair, int* place) { a.group_pairs.data[atomicAdd(place, 1)] = pair; });
}

template <bool kFew>
__global__ void __launch_bounds__(kThreads) select_experts_kernel(const Arguments a) {
  __shared__ Shared shared;
  const int token = blockIdx.x, thread = threadIdx.x, top_k = a.ids.size[1];
  const bool writer = thread >= kThreads - 32;
  if (blockIdx.y > 0) return gather_latent(a, token);
  if (kFew && gridDim.x > 1) {
    init_barriers(shared.barriers);
    if (token == 0 && thread == 0) shared.barriers[0].expect(gridDim.x * top_k * sizeof(float));
  }
  choose(a, token, shared);
  if (kFew && gridDim.x > 1 && thread < top_k) {
    shared.barriers[0].send(0, &shared.pairs[token * top_k + thread],
                            __int_as_float(shared.chosen[thread]));
  }
  if (writer) write_choice(a, token, shared);
  if (kFew) {
    if (token == 0) group_few(a, shared);
    return;
  }
  unsigned before = 0;
  __syncwarp();
  if (thread == kThreads - 1) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(a.arrivals.data), "r"(gridDim.x - 1)
                 : "memory");
  }
  if (__syncthreads_or(before == gridDim.x - 1)) group_many(a, shared);
}

namespace many_rows {

// A long step only chooses. Its inbox holds just the logits, and `grouped_sort` does the rest.
__global__ void __launch_bounds__(kThreads, 8) select_experts_kernel(const Arguments a) {
  __shared__ Shared shared;
  const int token = blockIdx.x;
  choose(a, token, shared);
  if (threadIdx.x < 32) write_choice(a, token, shared);
}

}  // namespace many_rows

void select_experts(TensorView parts, int timeout_ms, TensorView bias, double scale,
                    int first_local, int locals, MaybeTensor real_rows, TensorView arrivals,
                    MaybeTensor latent, TensorView ids, TensorView weights,
                    TensorView group_experts, TensorView group_pairs, bool pdl) {
  const int tokens = ids.size(0), top_k = ids.size(1), experts = bias.size(0);
  const int width = latent.has_value() ? latent.value().size(1) : 0, ranks = parts.size(1),
            groups = group_pairs.size(0);
  const int latent_share = 8 * ceil_div(width, 8 * ranks),
            router_share = 8 * ceil_div(experts, 8 * ranks);
  REQUIRE(experts <= kMaxExperts && top_k <= std::min(experts, kMaxTopK))
      << "the top " << top_k << " of " << experts << " experts is not supported";
  REQUIRE(ids.IsContiguous() && group_pairs.IsContiguous()) << "the plan must be contiguous";
  const Arguments a{
      Inbox::of<float>(parts, timeout_ms, tokens, latent_share + router_share),
      view<float>(bias, "bias", {experts}),
      float(scale),
      first_local,
      locals,
      latent_share / 4,
      real_rows.has_value() ? view<int>(real_rows.value(), "real_rows", {1}, 4).data : nullptr,
      view<int>(arrivals, "arrivals", {1}, 4),
      view<bf16>(latent, "latent", {tokens, width}),
      view<int>(ids, "ids", {tokens, top_k}, 4),
      view<float>(weights, "weights", {tokens, top_k}, 4),
      view<int>(group_experts, "group_experts", {1 + groups}, 4),
      view<int>(group_pairs, "group_pairs", {groups, kGroup})};
  if (groups == 0) {
    REQUIRE(timeout_ms == 0) << "a step without groups cannot poll";
    return launch(many_rows::select_experts_kernel, {dim3(tokens), kThreads}, ids.device(), pdl, a);
  }
  const dim3 blocks(tokens, 1 + ceil_div(width, 4 * kThreads));
  const bool few = tokens <= kGroup;
  launch(few ? select_experts_kernel<true> : select_experts_kernel<false>,
         {blocks, kThreads, few ? tokens : 1}, ids.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(select_experts, select_experts);
