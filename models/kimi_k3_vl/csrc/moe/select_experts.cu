// The router's top-k choice, and for a decode step the grouping of the choices by expert.
//
// Block (token, 0) chooses a token's experts and writes them. One such block then groups all
// tokens' choices. Up to 16 tokens form one cluster, whose first block does that. With more, the
// last block to finish does.
//
// Memory would idle from the choice until `experts_up` has started and read the groups. So the
// blocks (token, 1 to `choosers` - 1) repeat the choice on other SMs, and all prefetch the chosen
// weights into L2. The remaining blocks gather the token's latent.
#include "cluster.cuh"
#include "selection.cuh"

constexpr int kMaxCluster = 16;

struct Arguments : Selection {
  View<uint8_t, 2> gate_up;
  int choosers, prefetch_bytes;  // The second is for each block.
};

__device__ void gather_latent(const Arguments& a, int token) {
  const int vector = (blockIdx.y - a.choosers) * kThreads + threadIdx.x;
  a.inbox.open();
  if (4 * vector >= a.latent.size[1]) return;
  uint4* place = a.latent_at(token, vector);
  const float4 v = as_floats(a.inbox.read(place));
  if (a.inbox.timeout_ms) store_sentinel(place);
  pdl_wait();
  *reinterpret_cast<uint2*>(a.latent.at(token, 4 * vector)) = {pack_bf16(v.x, v.y),
                                                               pack_bf16(v.z, v.w)};
}

// One warp prefetches the start of this block's stripe of each chosen local expert.
__device__ void prefetch(const Arguments& a, const int* chosen) {
  const int lane = threadIdx.x % 32, stripe = a.gate_up.size[1] / a.choosers & ~15;
  const unsigned local = lane < a.top_k() ? chosen[lane] - a.groups.first_local : ~0u;
  const int experts = __popc(__ballot_sync(kWholeWarp, local < a.groups.locals));
  const int bytes = min(stripe, a.prefetch_bytes / max(experts, 1) & ~15);
  if (local < a.groups.locals && bytes)
    prefetch_l2(a.gate_up.at(local, blockIdx.y * stripe), bytes);
}

// One warp puts the sentinel back in a token's logits.
__device__ void reset_logits(const Arguments& a, int token) {
  for (int vector = threadIdx.x % 32; 4 * vector < a.bias.size[0]; vector += 32) {
    store_sentinel(a.logits_at(token, vector));
  }
}

// The first block of the cluster receives all tokens' choices in its shared memory.
template <int kTiles>
__device__ void group_in_cluster(const Arguments& a, Groups::Shared& shared, const int* chosen,
                                 MBarrier& received) {
  __shared__ float
      ids[kTiles * kGroup * kMaxTopK];  // `MBarrier::send` carries their bits as floats.
  const int token = blockIdx.x, tokens = gridDim.x, thread = threadIdx.x;
  if (tokens > 1 && thread < a.top_k()) {
    received.send(0, &ids[token * a.top_k() + thread], __int_as_float(chosen[thread]));
  }
  if (token > 0) return;
  pdl_wait();
  a.groups.empty_columns();
  if (tokens > 1) received.wait(0);
  a.groups.in_order<kTiles>(shared, tokens, a.top_k(), [&](int pair) {
    return tokens > 1 ? __float_as_int(ids[pair]) : chosen[pair];
  });
}

// The last warp has written this block's choice, and its last lane publishes that.
__device__ void group_if_last(const Arguments& a, Groups::Shared& shared) {
  const int tokens = gridDim.x;
  unsigned before = 0;
  __syncwarp();
  if (threadIdx.x == kThreads - 1) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(a.arrivals.data), "r"(tokens - 1)
                 : "memory");
  }
  if (!__syncthreads_or(before == tokens - 1)) return;
  if (tokens > kMaxTiles * kGroup)
    return a.groups.by_sorting(shared, a.ids.data, tokens * a.top_k());
  a.groups.empty_columns();
  a.groups.in_order<kMaxTiles>(shared, tokens, a.top_k(),
                               [&](int pair) { return __ldcg(a.ids.data + pair); });
}

// `kClusterTiles` counts the cluster's tiles of 8 tokens, and is 0 if the tokens form no cluster.
template <int kClusterTiles>
__global__ void __launch_bounds__(kThreads) select_experts_kernel(const Arguments a) {
  __shared__ TopK<kThreads>::Shared choice;
  __shared__ Groups::Shared grouping;
  __shared__ MBarrier received[1];
  const int token = blockIdx.x, warp = threadIdx.x / 32;
  if (blockIdx.y >= a.choosers) return gather_latent(a, token);
  const bool leads = blockIdx.y == 0, padding = a.is_padding(token);
  if (kClusterTiles && leads && gridDim.x > 1) {
    init_barriers(received);
    if (token == 0 && threadIdx.x == 0) received[0].expect(gridDim.x * a.top_k() * sizeof(float));
  }
  grouping.clear();
  TopK<kThreads> top(choice, a.bias);
  const uint4* logits = kept(a.logits_at(token, top.vector(0)));
  a.inbox.open();
  // A whole block that spun would slow the pushes that it waits for, so one thread spins first.
  if (threadIdx.x == 0) a.inbox.read(logits);
  __syncthreads();
  top.score({top.holds(0) ? a.inbox.read(logits) : uint4{}});

  // The first warps group the pairs, so the last two take the other jobs.
  constexpr int kWriter = kThreads / 32 - 1, kPrefetcher = kWriter - 1;
  unsigned earlier_readers = 0;
  if (threadIdx.x == 32 * kPrefetcher && a.inbox.timeout_ms && a.choosers > 1) {
    earlier_readers = a.earlier_readers(token, a.choosers);
  }
  top.choose(a.top_k(), padding);
  if (warp == kPrefetcher) prefetch(a, choice.chosen);
  if (leads) {
    if (warp == kWriter) top.write(a.top_k(), a.scale, a.ids.at(token), a.weights.at(token));
    if constexpr (kClusterTiles > 0) {
      group_in_cluster<kClusterTiles>(a, grouping, choice.chosen, received[0]);
    } else {
      group_if_last(a, grouping);
    }
  }
  if (warp == kPrefetcher && a.inbox.timeout_ms &&
      __shfl_sync(kWholeWarp, earlier_readers, 0) == a.choosers - 1) {
    reset_logits(a, token);
  }
}

namespace many_rows {

// Fewer threads a token spend fewer instructions on it, which is what bounds a long step.
constexpr int kThreads = 64;

// A long step only chooses. Its inbox holds just the logits, and `grouped_sort` does the rest.
__global__ void __launch_bounds__(kThreads) select_experts_kernel(const Arguments a) {
  __shared__ TopK<kThreads>::Shared choice;
  const int token = blockIdx.x;
  TopK<kThreads> top(choice, a.bias);
  a.inbox.open();
  uint4 logits[top.kVectors] = {};
#pragma unroll
  for (int i = 0; i < top.kVectors; ++i) {
    if (top.holds(i)) logits[i] = load16(a.logits_at(token, top.vector(i)));
  }
  const bool padding = a.is_padding(token);
  top.score(logits);
  top.choose(a.top_k(), padding);
  if (threadIdx.x < 32) top.write(a.top_k(), a.scale, a.ids.at(token), a.weights.at(token));
}

}  // namespace many_rows

// About `blocks` blocks choose, and together prefetch at most `prefetch_bytes` of `gate_up`.
void select_experts(TensorView parts, int timeout_ms, TensorView bias, double scale,
                    int first_local, int locals, MaybeTensor real_rows, TensorView arrivals,
                    MaybeTensor latent, TensorView ids, TensorView weights,
                    TensorView group_experts, TensorView group_pairs, MaybeTensor gate_up,
                    int blocks, int prefetch_bytes, bool pdl) {
  const int tokens = ids.size(0), groups = group_pairs.size(0);
  const int choosers = gate_up.has_value() ? std::max(1, blocks / tokens) : 1;
  const Arguments a{Selection::of(parts, timeout_ms, bias, scale, first_local, locals, real_rows,
                                  arrivals, latent, ids, weights, group_experts, group_pairs),
                    view<uint8_t>(gate_up, "gate_up", {locals, -1}), choosers,
                    prefetch_bytes / (tokens * choosers)};
  if (groups == 0) {
    REQUIRE(timeout_ms == 0) << "a step without groups cannot poll";
    return launch(many_rows::select_experts_kernel, {dim3(tokens), many_rows::kThreads},
                  ids.device(), pdl, a);
  }
  const bool clustered = tokens <= kMaxCluster;
  const auto kernel = !clustered         ? select_experts_kernel<0>
                      : tokens <= kGroup ? select_experts_kernel<1>
                                         : select_experts_kernel<2>;
  // A cluster of more than 8 blocks must be asked for. If that fails, so does the launch.
  if (clustered) cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  const dim3 grid(tokens, choosers + ceil_div(a.latent.size[1], 4 * kThreads));
  launch(kernel, {grid, kThreads, clustered ? tokens : 1}, ids.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(select_experts, select_experts);
