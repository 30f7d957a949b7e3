// Block (0, request, 0) normalises q_a, and block (0, request, 1) writes the cache's row.
#include "cluster.cuh"
#include "lamport.cuh"
#include "paging.cuh"

struct Arguments {
  Inbox inbox;
  Paging paging;
  View<bf16, 1> q_norm, kv_norm;
  View<bf16, 2> q_a;
  float eps;
};

__global__ void __launch_bounds__(1024) mla_append_kernel(const Arguments a) {
  ClusterReduce reduce;
  const int request = blockIdx.y, column = reduce.column, q_rank = a.q_norm.size[0];
  const bool cached = blockIdx.z;
  const int normed = cached ? kLatent : q_rank, vector = (column + cached * q_rank) / 8;
  const bool active = column < (cached ? kCacheRow : q_rank);
  const uint4 weight =
      column < normed ? load16((cached ? a.kv_norm.data : a.q_norm.data) + column) : uint4{};
  a.inbox.open();
  bf16* out = cached ? a.paging.row(request, a.paging.lengths.of(request) - 1) : a.q_a.at(request);
  const int each = a.inbox.vectors();
  const uint4 raw = active ? a.inbox.take(request, vector / each, vector % each) : uint4{};
  const Float8 x = raw;
  const float squares = reduce.sum(column < normed ? x.dot(x) : 0);
  pdl_wait();
  if (active)
    store16(out + column, column < normed ? x.normed(squares, normed, a.eps, weight) : raw);
}

void mla_append(TensorView parts, int timeout_ms, TensorView q_norm, TensorView kv_norm, double eps,
                TensorView pages, int page_offset, TensorView page_table, TensorView kv_lens,
                TensorView q_a, bool pdl) {
  const int requests = q_a.size(0), q_rank = q_norm.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, requests),
                    Paging(pages, page_offset, page_table, kv_lens, requests),
                    view<bf16>(q_norm, "q_norm", {q_rank}),
                    view<bf16>(kv_norm, "kv_norm", {kLatent}),
                    view<bf16>(q_a, "q_a", {requests, q_rank}),
                    float(eps)};
  REQUIRE(8 * a.inbox.ranks() * a.inbox.vectors() >= q_rank + kCacheRow)
      << "the inbox is too narrow";
  Grid grid = ClusterReduce::grid(std::max(q_rank, kCacheRow), requests, 1);
  REQUIRE(q_rank % 8 == 0 && grid.cluster == 1) << "a q_a of " << q_rank << " is not supported";
  grid.blocks = dim3(1, requests, 2);
  launch(mla_append_kernel, grid, q_a.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_append, mla_append);
