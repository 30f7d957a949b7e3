// Adds up a token's weighted outputs from its local experts, in the order of its choices.
#include "interleave.cuh"
#include "mxfp4.cuh"

struct Arguments {
  View<bf16, 3> each;
  View<int, 2> ids;
  View<float, 2> weights;
  View<bf16, 2> out;
  int first_local, locals;
};

__global__ void grouped_sum_kernel(const Arguments a) {
  constexpr int kAtOnce = 4;
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  const int lane = threadIdx.x % 32;
  const bool active = column < a.out.size[1], chosen = lane < a.ids.size[1];
  const float weight = chosen ? kPostscale * *a.weights.at(token, lane) : 0;
  const unsigned expert = chosen ? *a.ids.at(token, lane) - a.first_local : ~0u;
  pdl_wait();  // The choices were complete before the predecessor began.
  pdl_launch_dependents();
  Float8 total;
  for (unsigned left = __ballot_sync(kWholeWarp, expert < a.locals); left;) {
    uint4 rows[kAtOnce];
    float factors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, left &= left - 1) {
      const int choice = left ? __ffs(left) - 1 : 0;
      rows[i] = left && active ? load16(a.each.at(token, choice, column)) : uint4{};
      factors[i] = __shfl_sync(kWholeWarp, weight, choice);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) total.add(rows[i], factors[i]);
  }
  const uint4 v = interleaved(total.packed());
  if (active) store16(a.out.at(token, column), v);
}

void grouped_sum(TensorView each, TensorView ids, TensorView weights, int first_local, int locals,
                 TensorView out, bool pdl) {
  const int tokens = out.size(0), width = out.size(1), top_k = ids.size(1);
  const Arguments a{view<bf16>(each, "each", {tokens, top_k, width}),
                    view<int>(ids, "ids", {tokens, top_k}, 4),
                    view<float>(weights, "weights", {tokens, top_k}, 4),
                    view<bf16>(out, "out", {tokens, width}),
                    first_local,
                    locals};
  launch(grouped_sum_kernel, row_grid(tokens, width), out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_sum, grouped_sum);
