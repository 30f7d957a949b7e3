// Merges each query row's splits of this rank's tokens, and sends the row to its head's owner.
#include "lamport.cuh"
#include "merging.cuh"

struct Arguments {
  SplitResults results;
  View<uint4, 2> rows;
  View<int64_t, 1> offsets;
  int query_rows, rows_a_block;
  Splitting splitting;
};

// Three bf16 terms hold all the bits of a float.
__device__ uint4 as_terms(float lse) {
  const float high = round_bf16(lse), rest = isinf(lse) ? 0 : lse - high;
  return {pack_bf16(high, rest), pack_bf16(rest - round_bf16(rest), 0)};
}

__global__ void __launch_bounds__(BlockMerge::kThreads)
    mla_scatter_kernel(const __grid_constant__ Arguments a) {
  __shared__ BlockMerge merge;
  __shared__ uint4* places[BlockMerge::kWarps];
  pdl_launch_dependents();
  const int first = blockIdx.x * a.rows_a_block, rows = min(a.rows_a_block, a.query_rows - first);
  const int warps_each = BlockMerge::kWarps / a.rows_a_block, own = threadIdx.x / 32 / warps_each;
  Partials partials{};
  if (own < rows) {
    const int heads = a.splitting.heads, token = (first + own) / heads,
              head = (first + own) % heads;
    const int each = heads / a.offsets.size[0];
    const int64_t offset = *a.offsets.at(head / each) / 16;
    partials = a.splitting.of_query(token, head);
    if (threadIdx.x % (32 * warps_each) == 0) {
      places[own] = a.rows.at(token, head % each * (kSentRow / 8)) + offset;
    }
  }
  pdl_wait();
  merge.run(a.results, partials, rows, warps_each, [&](int row, uint2 columns, float lse) {
    const int thread = threadIdx.x % 128;
    const uint4 vector{columns.x, columns.y, __shfl_down_sync(kWholeWarp, columns.x, 1),
                       __shfl_down_sync(kWholeWarp, columns.y, 1)};
    if (thread % 2 == 0) store_relaxed(places[row] + thread / 2, sendable(vector));
    if (thread == 1) store_relaxed(places[row] + kLatent / 8, sendable(as_terms(lse)));
  });
}

// The outbox's peers own equal runs of the heads.
void mla_scatter(TensorView sums, TensorView lse, TensorView kv_lens, Shape contexts, Shape shard,
                 int tokens, int heads, TensorView rows, TensorView offsets, int multiprocessors,
                 bool pdl) {
  const int peers = offsets.size(0);
  const int each = BlockMerge::rows_a_block(tokens * heads, 1, multiprocessors);
  REQUIRE(rows.dtype() == dtype_of<bf16>() && heads % peers == 0 && tokens <= rows.size(0))
      << "the rows do not fit the outbox";
  const Arguments a{SplitResults(sums, lse),
                    vectors_of(rows, "outbox", {-1, heads / peers * kSentRow}),
                    view<int64_t>(offsets, "offsets", {peers}, 8),
                    tokens * heads,
                    each,
                    Splitting(Requests(kv_lens, contexts, tokens), TokenShard(shard), heads,
                              sums.size(1), sums.size(0), multiprocessors)};
  const Grid grid{dim3(ceil_div(tokens * heads, each)), BlockMerge::kThreads};
  launch(mla_scatter_kernel, grid, rows.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_scatter, mla_scatter);
