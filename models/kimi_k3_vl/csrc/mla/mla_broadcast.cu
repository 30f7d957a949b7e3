// Joins the two parts of each absorbed query, and sends it to every rank that shares the cache.
#include "lamport.cuh"
#include "paging.cuh"

constexpr int kVectors = kCacheRow / 8;

struct Arguments {
  View<bf16, 3> absorbed, q_pe;
  View<uint4, 2> rows;
  View<int64_t, 1> offsets;
};

// A block sends one head of one token, to as many as eight peers at once.
__global__ void mla_broadcast_kernel(const Arguments a) {
  pdl_launch_dependents();
  const int token = blockIdx.x, head = blockIdx.y, vector = threadIdx.x % kVectors;
  const int column = 8 * vector, step = blockDim.x / kVectors;
  int peer = threadIdx.x / kVectors;
  int64_t offset = *a.offsets.at(peer);
  pdl_wait();
  const uint4 v = sendable(load16(column < kLatent ? a.absorbed.at(token, head, column)
                                                   : a.q_pe.at(token, head, column - kLatent)));
  while (true) {
    store_relaxed(a.rows.at(token, head * kVectors + vector) + offset / 16, v);
    if ((peer += step) >= a.offsets.size[0]) return;
    offset = *a.offsets.at(peer);
  }
}

void mla_broadcast(TensorView absorbed, TensorView q_pe, TensorView rows, TensorView offsets,
                   bool pdl) {
  const int tokens = absorbed.size(0), heads = absorbed.size(1), peers = offsets.size(0);
  REQUIRE(rows.dtype() == dtype_of<bf16>() && tokens <= rows.size(0))
      << "the queries do not fit the outbox";
  const Arguments a{view<bf16>(absorbed, "absorbed", {tokens, heads, kLatent}),
                    view<bf16>(q_pe, "q_pe", {tokens, heads, kCacheRow - kLatent}),
                    vectors_of(rows, "outbox", {-1, heads * kCacheRow}),
                    view<int64_t>(offsets, "offsets", {peers}, 8)};
  const Grid grid{dim3(tokens, heads), kVectors * std::min(peers, 8)};
  launch(mla_broadcast_kernel, grid, rows.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_broadcast, mla_broadcast);
