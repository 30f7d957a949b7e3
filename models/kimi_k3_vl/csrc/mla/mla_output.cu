// A cluster of eight blocks takes one head of one request. Each merges 64 latent columns over the
// splits and multiplies them by its columns of v_up; then each sums and gates 16 of the values.
#include "cluster.cuh"
#include "paging.cuh"

constexpr int kValues = 128, kThreads = kValues, kCluster = 8;
constexpr int kColumns = kLatent / kCluster, kOwned = kValues / kCluster;
constexpr int kGroups = kThreads / (kColumns / 4), kBatch = 4;  // Each group takes every 8th split.

struct Arguments {
  View<float, 4> sums;
  View<float, 3> lse;
  Lengths lengths;
  View<bf16, 3> v_up;
  View<bf16, 2> gate, out;
};

__global__ void __launch_bounds__(kThreads) mla_output_kernel(const Arguments a) {
  __shared__ MBarrier barriers[1];
  __shared__ alignas(16) float group_sums[kGroups][kColumns], latent[kColumns];
  __shared__ float group_max[kGroups], group_row_sums[kGroups], partials[kCluster][kOwned];
  pdl_launch_dependents();
  const int thread = threadIdx.x, block = blockIdx.x, head = blockIdx.y, request = blockIdx.z;
  const int row = thread / 8, part = thread % 8;  // It holds 8 columns of this row of every block.
  uint4 v_up[kCluster];
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    v_up[i] = load16(a.v_up.at(head, i * kOwned + row, block * kColumns + 8 * part));
  }
  const int splits = Splitting(a.lengths.of(request), a.sums.size[2]).used();
  init_barriers(barriers);
  if (thread == 0) barriers[0].expect(sizeof(partials));
  pdl_wait();

  const int value = head * kValues + block * kOwned + thread % kOwned;
  const bf16 gate = *a.gate.at(request, value);
  const int group = thread / (kColumns / 4), column = 4 * (thread % (kColumns / 4));
  float4 sum{};
  float row_max = -1e30f, row_sum = 0;
  for (int first = group; first < splits; first += kGroups * kBatch) {
    float lse[kBatch];
    float4 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kGroups;
      lse[i] = split < splits ? *a.lse.at(request, head, split) : -INFINITY;
      parts[i] = split < splits
                     ? as_floats(load16(a.sums.at(request, head, split, block * kColumns + column)))
                     : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float new_max = fmaxf(row_max, lse[i]), old = exp2f(row_max - new_max),
                  fresh = exp2f(lse[i] - new_max);
      const float4 p = parts[i];
      sum = {sum.x * old + p.x * fresh, sum.y * old + p.y * fresh, sum.z * old + p.z * fresh,
             sum.w * old + p.w * fresh};
      row_sum = row_sum * old + fresh;
      row_max = new_max;
    }
  }
  *reinterpret_cast<float4*>(&group_sums[group][column]) = sum;
  if (column == 0) group_max[group] = row_max, group_row_sums[group] = row_sum;
  __syncthreads();

  if (thread < kColumns) {
    for (const float other : group_max) row_max = fmaxf(row_max, other);
    float merged = 0, total = 0;
    for (int i = 0; i < kGroups; ++i) {
      const float factor = exp2f(group_max[i] - row_max);
      merged += factor * group_sums[i][thread], total += factor * group_row_sums[i];
    }
    latent[thread] = __fdividef(merged, total);
  }
  __syncthreads();

  Float8 x;
  for (int i = 0; i < 8; ++i) x.x[i] = latent[8 * part + i];
  float partial = 0;
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    const float product = lane_sum<8>(x.dot(v_up[i]));
    if (i == part) partial = product;
  }
  barriers[0].send(part, &partials[block][row], partial);
  if (thread >= kOwned) return;
  barriers[0].wait(0);
  float total = 0;
  for (int i = 0; i < kCluster; ++i) total += partials[i][thread];
  *a.out.at(request, value) = round_bf16(total) * round_bf16(sigmoid(gate));
}

void mla_output(TensorView sums, TensorView lse, TensorView kv_lens, TensorView v_up,
                TensorView gate, TensorView out, bool pdl) {
  const int requests = sums.size(0), heads = sums.size(1), splits = sums.size(2);
  const Arguments a{view<float>(sums, "sums", {requests, heads, splits, kLatent}),
                    view<float>(lse, "lse", {requests, heads, splits}, 4),
                    Lengths(kv_lens, requests),
                    view<bf16>(v_up, "v_up", {heads, kValues, kLatent}),
                    view<bf16>(gate, "gate", {requests, heads * kValues}, 2),
                    view<bf16>(out, "out", {requests, heads * kValues})};
  const Grid grid{dim3(kCluster, heads, requests), kThreads, kCluster};
  launch(mla_output_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_output, mla_output);
