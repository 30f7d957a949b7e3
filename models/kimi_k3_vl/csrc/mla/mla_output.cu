// Merges each query row's splits by their log-sum-exp, multiplies the latent by v_up, and gates it.
//
// A few rows are spread over many SMs, for the least latency. Many rows share each load of v_up.
#include "merging.cuh"
#include "mma.cuh"

struct Arguments {
  SplitResults results;
  View<bf16, 3> v_up;
  View<bf16, 2> gate, out;
  int tokens_a_block, ranks;  // With `ranks`, a token has a split from each, and no `splitting`.
  Splitting splitting;

  __device__ Partials of_query(int token, int head) const {
    const int heads = v_up.size[0];
    return ranks ? Partials{token * ranks * heads + head, heads, ranks}
                 : splitting.of_query(token, head);
  }
};

__device__ bf16 gated(float value, bf16 gate) {
  return round_bf16(value) * round_bf16(sigmoid(gate));
}

// A cluster of eight blocks takes one head of one token. Each merges 64 latent columns and
// multiplies them by its columns of v_up; then each sums and gates 16 of the values.
namespace few {

constexpr int kThreads = kHeadDim, kCluster = 8, kMaxRows = 96;
constexpr int kColumns = kLatent / kCluster, kOwned = kHeadDim / kCluster;
constexpr int kGroups = kThreads / (kColumns / 4);  // Each group takes every 8th split.

__global__ void __launch_bounds__(kThreads) mla_output_kernel(const __grid_constant__ Arguments a) {
  __shared__ MBarrier barriers[1];
  __shared__ alignas(16) float group_sums[kGroups][kColumns], latent[kColumns];
  __shared__ float group_max[kGroups], group_weights[kGroups], products[kCluster][kOwned];
  pdl_launch_dependents();
  const int thread = threadIdx.x, block = blockIdx.x, head = blockIdx.y, token = blockIdx.z;
  const int row = thread / 8, part = thread % 8;  // It holds 8 columns of this row of every block.
  uint4 v_up[kCluster];
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    v_up[i] = load16(a.v_up.at(head, i * kOwned + row, block * kColumns + 8 * part));
  }
  const Partials partials = a.of_query(token, head);
  init_barriers(barriers);
  if (thread == 0) barriers[0].expect(sizeof(products));
  pdl_wait();

  const int value = head * kHeadDim + block * kOwned + thread % kOwned;
  const bf16 gate = *a.gate.at(token, value);
  const int group = thread / (kColumns / 4), column = 4 * (thread % (kColumns / 4));
  Merge<1> merge;
  merge.add<4>(a.results, partials, group, kGroups, block * kColumns + column);
  *reinterpret_cast<float4*>(&group_sums[group][column]) = merge.sums[0];
  if (column == 0) group_max[group] = merge.max, group_weights[group] = merge.weight;
  __syncthreads();

  if (thread < kColumns) {
    float top = kLowestScore, merged = 0, total = 0;
    for (const float other : group_max) top = fmaxf(top, other);
    for (int i = 0; i < kGroups; ++i) {
      const float factor = fast_exp2(group_max[i] - top);
      merged += factor * group_sums[i][thread], total += factor * group_weights[i];
    }
    latent[thread] = __fdividef(merged, total);
  }
  __syncthreads();

  Float8 x;
  for (int i = 0; i < 8; ++i) x.x[i] = latent[8 * part + i];
  float sent = 0;
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    const float product = lane_sum<8>(x.dot(v_up[i]));
    if (i == part) sent = product;
  }
  barriers[0].send(part, &products[block][row], sent);
  if (thread >= kOwned) return;
  barriers[0].wait(0);
  float total = 0;
  for (int i = 0; i < kCluster; ++i) total += products[i][thread];
  *a.out.at(token, value) = gated(total, gate);
}

}  // namespace few

// A block takes one head of up to 16 tokens, which share its warps, while v_up arrives in shared
// memory. Then a warp multiplies 16 of its rows by 8 tokens' latents.
namespace many {

constexpr int kWarps = BlockMerge::kWarps, kThreads = BlockMerge::kThreads;

struct Shared {
  bf16 v_up[kHeadDim][kLatent + 8], latents[kWarps][kLatent + 8];
  BlockMerge merge;
  MBarrier landed[1];
};

__global__ void __launch_bounds__(kThreads) mla_output_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ uint4 storage[];
  Shared& shared = *reinterpret_cast<Shared*>(storage);
  pdl_launch_dependents();
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32, head = blockIdx.y;
  const int first = blockIdx.x * a.tokens_a_block, warps_each = kWarps / a.tokens_a_block;
  const int tokens = min(a.tokens_a_block, a.out.size[0] - first);
  init_barriers(shared.landed);
  if (thread == 0) shared.landed[0].expect(kHeadDim * kLatent * sizeof(bf16));
  if (const int row = 8 * warp + lane; lane < 8) {
    shared.landed[0].bulk_load(shared.v_up[row], a.v_up.at(head, row), kLatent * sizeof(bf16));
  }
  const int own = warp / warps_each;
  const Partials partials = own < tokens ? a.of_query(first + own, head) : Partials{};
  pdl_wait();

  // These are the tokens and values of this lane's part of the product.
  const int token = warp / 8 * 8 + lane % 4 * 2, value = head * kHeadDim + warp % 8 * 16 + lane / 4;
  bf16 gates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    gates[i] = *a.gate.at(first + min(token + i % 2, tokens - 1), value + i / 2 * 8);
  }
  shared.merge.run(a.results, partials, tokens, warps_each, [&](int row, uint2 columns, float) {
    reinterpret_cast<uint2*>(shared.latents[row])[thread % 128] = columns;
  });
  __syncthreads();
  if (warp / 8 * 8 >= tokens) return;

  shared.landed[0].wait(0);
  const bf16* weights = &shared.v_up[warp % 8 * 16 + lane % 16][lane / 16 * 8];
  const bf16* latent = &shared.latents[min(warp / 8 * 8 + lane % 8, tokens - 1)][lane / 8 * 8];
  float4 even{}, odd{};
#pragma unroll
  for (int k = 0; k < kLatent; k += 32) {
    const uint4 x = load_matrices(latent + k);
    mma(even, load_matrices(weights + k), x.x, x.y);
    mma(odd, load_matrices(weights + k + 16), x.z, x.w);
  }
  const float values[] = {even.x + odd.x, even.y + odd.y, even.z + odd.z, even.w + odd.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (token + i % 2 >= tokens) continue;
    *a.out.at(first + token + i % 2, value + i / 2 * 8) = gated(values[i], gates[i]);
  }
}

}  // namespace many

// Without `kv_lens`, `sums` is [tokens * ranks, heads, 512], as `mla_receive` leaves it.
void mla_output(TensorView sums, TensorView lse, MaybeTensor kv_lens, Shape contexts,
                TensorView v_up, TensorView gate, TensorView out, int multiprocessors, bool pdl) {
  const int tokens = out.size(0), heads = v_up.size(0), blocks = sums.size(0), rows = sums.size(1);
  const int each = BlockMerge::rows_a_block(tokens, heads, multiprocessors);
  Arguments a{SplitResults(sums, lse), view<bf16>(v_up, "v_up", {heads, kHeadDim, kLatent}),
              view<bf16>(gate, "gate", {tokens, heads * kHeadDim}, 2),
              view<bf16>(out, "out", {tokens, heads * kHeadDim}), each};
  if (kv_lens.has_value()) {
    a.splitting = Splitting(Requests(kv_lens.value(), contexts, tokens), {}, heads, rows, blocks,
                            multiprocessors);
  } else {
    REQUIRE(rows == heads && blocks % tokens == 0) << "each token needs all heads from each rank";
    a.ranks = blocks / tokens;
  }
  if (tokens * heads <= few::kMaxRows) {
    const Grid grid{dim3(few::kCluster, heads, tokens), few::kThreads, few::kCluster};
    return launch(few::mla_output_kernel, grid, out.device(), pdl, a);
  }
  const Grid grid{dim3(ceil_div(tokens, each), heads), many::kThreads, 1, sizeof(many::Shared)};
  launch(many::mla_output_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_output, mla_output);
