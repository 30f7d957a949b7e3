// Lists each local expert's (token, choice) pairs, in any order. It also copies each token's latent
// from the ranks' shares into one row, in the interleaved order that the product reads.
#include "interleave.cuh"

struct Arguments {
  View<bf16, 3> latent;  // [tokens, ranks, share]
  View<bf16, 2> out;
  View<int, 2> ids, pairs;
  View<int, 1> counts;
  int first_local;
};

__global__ void grouped_sort_kernel(const Arguments a) {
  pdl_wait();
  pdl_launch_dependents();
  const int token = blockIdx.x, thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int top_k = a.ids.size[1], column = 8 * thread, share = a.latent.size[2];
  const bool active = column < a.out.size[1];
  const unsigned expert = thread < top_k ? *a.ids.at(token, thread) - a.first_local : ~0u;
  const uint4 v =
      interleaved(active ? load16(a.latent.at(token, column / share, column % share)) : uint4{});
  if (active) store16(a.out.at(token, column), v);
  if (expert < a.counts.size[0]) {
    *a.pairs.at(expert, atomicAdd(a.counts.at(expert), 1)) = token * top_k + thread;
  }
}

void grouped_sort(TensorView latent, TensorView ids, int first_local, TensorView counts,
                  TensorView pairs, TensorView out, bool pdl) {
  const int tokens = latent.size(0), width = out.size(1), experts = counts.size(0);
  REQUIRE(ids.size(1) <= 32) << "at most the top 32 are supported";
  const Arguments a{view<bf16>(latent, "latent", {tokens, -1, -1}),
                    view<bf16>(out, "out", {tokens, width}),
                    view<int>(ids, "ids", {tokens, -1}, 4),
                    view<int>(pairs, "pairs", {experts, tokens}, 4),
                    view<int>(counts, "counts", {experts}, 4),
                    first_local};
  REQUIRE(latent.size(2) % 8 == 0 && latent.size(1) * latent.size(2) >= width)
      << "the shares must be whole 16-byte vectors, and cover the latent";
  launch(grouped_sort_kernel, row_grid(tokens, width), out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_sort, grouped_sort);
