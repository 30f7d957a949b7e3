// Cuts each expert's pairs into runs of equal length, and sorts the runs from the widest to the
// narrowest by a counting sort. An expert's runs stay adjacent, so that the blocks which take them
// find its weights in L2. A thread takes one expert, and zeroes its count for the next launch.
#include "common.cuh"

constexpr int kThreads = 1024, kStep = 8, kWidths = 32;

struct Arguments {
  View<int, 1> counts;
  // Row 0 holds their number and the products' counters, and each later row (expert, first pair,
  // length).
  View<int, 2> runs;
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
  const int each = total ? kStep * ceil_div(total, kStep * ceil_div(total, a.longest)) : 0;
  const int width = kWidths - each / kStep;  // The widest runs come first.
  const int offset = total ? atomicAdd(&places[width], ceil_div(total, each)) : 0;
  if (total) *a.counts.at(expert) = 0;
  __syncthreads();
  if (expert < kWidths) {
    const int count = places[expert], end = lane_prefix_sum(count);
    places[expert] = end - count;
    if (expert == kWidths - 1) *reinterpret_cast<int4*>(a.runs.at(0)) = {end};
  }
  __syncthreads();
  for (int start = 0, run = offset; start < total; start += each, ++run) {
    *reinterpret_cast<int4*>(a.runs.at(1 + places[width] + run)) = {expert, start,
                                                                    min(each, total - start)};
  }
}

void grouped_plan(TensorView counts, int longest, TensorView runs, bool pdl) {
  REQUIRE(counts.size(0) <= kThreads) << "at most " << kThreads << " experts are supported";
  REQUIRE(longest % kStep == 0 && longest <= kStep * kWidths) << "a run cannot be " << longest;
  const Arguments a{view<int>(counts, "counts", {-1}, 4), view<int>(runs, "runs", {-1, 4}),
                    longest};
  launch(grouped_plan_kernel, {dim3(1), kThreads}, runs.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(grouped_plan, grouped_plan);
