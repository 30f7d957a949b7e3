// Lists each local expert's pairs, in any order, and interleaves the latent.
#include "interleave.cuh"

struct Arguments {
  View<bf16, 2> latent, out;
  View<int, 2> ids, pairs;
  View<int, 1> counts;
  int first_local;
};

__global__ void grouped_sort_kernel(const Arguments a) {
  pdl_wait();
  pdl_launch_dependents();
  const int token = blockIdx.x, thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int top_k = a.ids.size[1];
  const bool active = 8 * thread < a.latent.size[1];
  const unsigned expert = thread < top_k ? *a.ids.at(token, thread) - a.first_local : ~0u;
  const uint4 v = interleaved(active ? load16(a.latent.at(token, 8 * thread)) : uint4{});
  if (active) store16(a.out.at(token, 8 * thread), v);
  if (expert < a.counts.size[0]) {
    *a.pairs.at(expert, atomicAdd(a.counts.at(expert), 1)) = token * top_k + thread;
  }
}

void grouped_sort(TensorView latent, TensorView ids, int first_local, TensorView counts,
                  TensorView pairs, TensorView out, bool pdl) {
  const int tokens = latent.size(0), width = latent.size(1), experts = counts.size(0);
  REQUIRE(ids.size(1) <= 32) << "at most the top 32 are supported";
  const Arguments a{view<bf16>(latent, "latent", {tokens, width}),
                    view<bf16>(out, "out", {tokens, width}),
                    view<int>(ids, "ids", {tokens, -1}, 4),
                    view<int>(pairs, "pairs", {experts, tokens}, 4),
                    view<int>(counts, "counts", {experts}, 4),
                    first_local};
  launch(grouped_sort_kernel, row_grid(tokens, width), out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_sort, grouped_sort);
