// Takes the rows that `mla_scatter` sent, and lays them out as splits for `mla_output`.
#include "lamport.cuh"
#include "merging.cuh"

constexpr int kThreads = 256, kVectors = kSentRow / 8;

struct Arguments {
  Inbox inbox;
  View<float, 3> sums;
  View<float, 2> lse;
};

__global__ void __launch_bounds__(kThreads) mla_receive_kernel(const Arguments a) {
  pdl_launch_dependents();
  const int split = blockIdx.x, vector = blockIdx.y * kThreads + threadIdx.x;
  const int token = split / a.inbox.ranks(), rank = split % a.inbox.ranks();
  const int head = vector / kVectors, column = vector % kVectors * 8;
  pdl_wait();
  if (vector >= a.inbox.vectors()) return;
  const Float8 v = a.inbox.take(token, rank, vector);
  if (column == kLatent) {
    *a.lse.at(split, head) = v.x[0] + v.x[1] + v.x[2];
  } else {
    auto* place = reinterpret_cast<float4*>(a.sums.at(split, head, column));
    place[0] = {v.x[0], v.x[1], v.x[2], v.x[3]}, place[1] = {v.x[4], v.x[5], v.x[6], v.x[7]};
  }
}

void mla_receive(TensorView parts, int timeout_ms, TensorView sums, TensorView lse, bool pdl) {
  const int splits = parts.size(0) * parts.size(1), heads = sums.size(1);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, -1, heads * kSentRow),
                    view<float>(sums, "sums", {splits, heads, kLatent}),
                    view<float>(lse, "lse", {splits, heads}, 4)};
  const dim3 blocks(splits, ceil_div(a.inbox.vectors(), kThreads));
  launch(mla_receive_kernel, {blocks, kThreads}, sums.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_receive, mla_receive);
