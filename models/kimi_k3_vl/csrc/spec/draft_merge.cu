// Merges `draft_attend`'s runs. A warp takes four channels of one head, and its lanes the runs.
#include "common.cuh"

constexpr int kRunsEach = 2;

struct Arguments {
  View<float, 4> sums;
  View<float, 3> lse;
  View<bf16, 3> out;
};

__global__ void __launch_bounds__(1024) draft_merge_kernel(const Arguments a) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x, head = blockIdx.y, lane = threadIdx.x % 32;
  const int channel = threadIdx.x / 32 * 4;
  float4 runs[kRunsEach];
  float lse[kRunsEach], row_max = -INFINITY;
  for (int i = 0; i < kRunsEach; ++i) {
    const int run = lane + 32 * i;
    const bool exists = run < a.sums.size[2];
    runs[i] = exists ? as_floats(load16(a.sums.at(token, head, run, channel))) : float4{};
    lse[i] = exists ? *a.lse.at(token, head, run) : -INFINITY;
    row_max = fmaxf(row_max, lse[i]);
  }
  for (int step = 16; step; step /= 2)
    row_max = fmaxf(row_max, __shfl_xor_sync(kWholeWarp, row_max, step));
  float4 s = {};
  float total = 0;
  for (int i = 0; i < kRunsEach; ++i) {
    const float w = exp2f(lse[i] - row_max);
    s = {s.x + w * runs[i].x, s.y + w * runs[i].y, s.z + w * runs[i].z, s.w + w * runs[i].w};
    total += w;
  }
  const float factor = 1 / lane_sum(total);
  const uint2 out{pack_bf16(lane_sum(s.x) * factor, lane_sum(s.y) * factor),
                  pack_bf16(lane_sum(s.z) * factor, lane_sum(s.w) * factor)};
  if (lane == 0) *reinterpret_cast<uint2*>(a.out.at(token, head, channel)) = out;
}

void draft_merge(TensorView sums, TensorView lse, TensorView out, bool pdl) {
  const int tokens = out.size(0), heads = out.size(1), dim = out.size(2), runs = sums.size(2);
  REQUIRE(runs <= 32 * kRunsEach && dim <= 128) << "there are too many runs or channels";
  const Arguments a{view<float>(sums, "sums", {tokens, heads, runs, dim}),
                    view<float>(lse, "lse", {tokens, heads, runs}, 4),
                    view<bf16>(out, "out", {tokens, heads, dim})};
  launch(draft_merge_kernel, {dim3(tokens, heads), 8 * dim}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(draft_merge, draft_merge);
