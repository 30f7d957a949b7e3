// Cuts each expert's pairs into even runs, and lists the runs from the widest to the narrowest.
#include "common.cuh"

constexpr int kThreads = 1024, kStep = 8, kWidths = 32;

struct Arguments {
  View<int, 1> counts;
  View<int, 2> runs;  // their number; then of each the expert, its first pair, and how many
  int longest;
};

__global__ void __launch_bounds__(kThreads) grouped_plan_kernel(const Arguments a) {
  __shared__ int places[kWidths];
  const int expert = threadIdx.x;
  if (expert < kWidths) places[expert] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  const int total = expert < a.counts.size[0] ? *a.counts.at(expert) : 0;
  const int each = total ? 16 * ceil_div(total, 16 * ceil_div(total, a.longest)) : 0;
  auto take_place = [&](int start) {
    return atomicAdd(&places[kWidths - ceil_div(min(each, total - start), kStep)], 1);
  };
  for (int start = 0; start < total; start += each) take_place(start);
  __syncthreads();
  if (expert < kWidths) {
    const int own = places[expert], end = lane_prefix_sum(own);
    places[expert] = end - own;
    if (expert == kWidths - 1) *a.runs.at(0) = end;
  }
  __syncthreads();
  for (int start = 0; start < total; start += each) {
    *reinterpret_cast<int4*>(a.runs.at(1 + take_place(start))) = {expert, start,
                                                                  min(each, total - start)};
  }
}

void grouped_plan(TensorView counts, int longest, TensorView runs, bool pdl) {
  REQUIRE(counts.size(0) <= kThreads) << "at most " << kThreads << " experts are supported";
  REQUIRE(longest % 16 == 0 && longest <= kStep * kWidths) << "a run cannot be " << longest;
  const Arguments a{view<int>(counts, "counts", {-1}, 4), view<int>(runs, "runs", {-1, 4}),
                    longest};
  launch(grouped_plan_kernel, {dim3(1), kThreads}, runs.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_plan, grouped_plan);
