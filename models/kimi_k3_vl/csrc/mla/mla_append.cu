// A token has two blocks: one normalises its q_a, and the other writes its row of the cache, if
// this rank holds it.
#include "cluster.cuh"
#include "fp8.cuh"
#include "lamport.cuh"

constexpr int kMaxGridRows = 32768;

struct Arguments {
  Inbox inbox;
  Paging paging;
  View<bf16, 1> q_norm, kv_norm;
  View<bf16, 2> q_a;
  float eps;
  Requests requests;
};

__global__ void __launch_bounds__(1024) mla_append_kernel(const __grid_constant__ Arguments a) {
  const int token = blockIdx.z / 2 * kMaxGridRows + blockIdx.y;
  if (token >= a.q_a.size[0]) return;
  ClusterReduce reduce;
  const int column = reduce.column, q_rank = a.q_norm.size[0];
  const bool cached = blockIdx.z % 2;
  const int normed = cached ? kLatent : q_rank, vector = (column + cached * q_rank) / 8;
  const bool active = column < (cached ? kCacheRow : q_rank);
  const uint4 weight =
      column < normed ? load16((cached ? a.kv_norm.data : a.q_norm.data) + column) : uint4{};
  a.inbox.open();
  void* out = a.q_a.at(token);
  if (cached) {
    const int request = a.requests.owner(token);
    const int from_end = a.requests.first_token(request + 1) - token;
    const int position = a.requests.length(request) - from_end;
    const TokenShard shard = a.paging.shard;
    out = shard.holds(position) ? a.paging.row(request, position >> shard.shift) : nullptr;
  }
  const int each = a.inbox.vectors();
  const uint4 raw = active ? a.inbox.take(token, vector / each, vector % each) : uint4{};
  const Float8 x = raw;
  const float squares = reduce.sum(column < normed ? x.dot(x) : 0);
  pdl_wait();
  if (!active || !out) return;
  const uint4 result = column < normed ? x.normed(squares, normed, a.eps, weight) : raw;
  if (cached && a.paging.is_fp8()) {
    static_cast<uint2*>(out)[column / 8] = quantize(result);
  } else {
    static_cast<uint4*>(out)[column / 8] = result;
  }
}

void mla_append(TensorView parts, int timeout_ms, TensorView q_norm, TensorView kv_norm, double eps,
                TensorView pages, int page_offset, TensorView page_table, TensorView kv_lens,
                Shape contexts, Shape shard, TensorView q_a, bool pdl) {
  const int tokens = q_a.size(0), q_rank = q_norm.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens),
                    Paging(pages, page_offset, page_table, kv_lens.size(0), TokenShard(shard)),
                    view<bf16>(q_norm, "q_norm", {q_rank}),
                    view<bf16>(kv_norm, "kv_norm", {kLatent}),
                    view<bf16>(q_a, "q_a", {tokens, q_rank}),
                    float(eps),
                    Requests(kv_lens, contexts, tokens)};
  REQUIRE(8 * a.inbox.ranks() * a.inbox.vectors() >= q_rank + kCacheRow)
      << "the inbox is too narrow";
  Grid grid = ClusterReduce::grid(std::max(q_rank, kCacheRow), tokens, 1);
  REQUIRE(q_rank % 8 == 0 && grid.cluster == 1) << "a q_a of " << q_rank << " is not supported";
  grid.blocks = dim3(1, std::min(tokens, kMaxGridRows), 2 * ceil_div(tokens, kMaxGridRows));
  launch(mla_append_kernel, grid, q_a.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_append, mla_append);
