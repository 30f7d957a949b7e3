// A cluster of eight blocks takes one head of one request. Each merges 64 latent columns over the
// splits and multiplies them by its columns of v_up; then each sums and gates 16 of the values.
#include "cluster.cuh"
#include "paging.cuh"

constexpr int kValues = 128, kThreads = kValues, kCluster = 8;
constexpr int kColumns = kLatent / kCluster, kOwned = kValues / kCluster;
constexpr int kTeams = kThreads / (kColumns / 4), kBatch = 4;  // Each team takes every 8th split.

struct Arguments {
  View<float, 4> sums;
  View<float, 3> log_weights;
  Lengths lengths;
  View<bf16, 3> v_up;
  View<bf16, 2> gate, out;
};

__global__ void __launch_bounds__(kThreads) mla_output_kernel(const Arguments a) {
  __shared__ Doorbell bells[1];
  __shared__ alignas(16) float team_sums[kTeams][kColumns], latent[kColumns];
  __shared__ float team_best[kTeams], team_weights[kTeams], partials[kCluster][kOwned];
  release_successor();
  const int thread = threadIdx.x, block = blockIdx.x, head = blockIdx.y, request = blockIdx.z;
  const int row = thread / 8, part = thread % 8;  // It holds 8 columns of this row of every block.
  uint4 v_up[kCluster];
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    v_up[i] = load16(a.v_up.at(head, i * kOwned + row, block * kColumns + 8 * part));
  }
  const int splits = Splitting(a.lengths.of(request), a.sums.size[2]).used();
  open_doorbells(bells);
  if (thread == 0) bells[0].expect(sizeof(partials));
  await_predecessor();

  const int value = head * kValues + block * kOwned + thread % kOwned;
  const bf16 gate = *a.gate.at(request, value);
  const int team = thread / (kColumns / 4), column = 4 * (thread % (kColumns / 4));
  float4 sum{};
  float best = -1e30f, weight = 0;
  for (int first = team; first < splits; first += kTeams * kBatch) {
    float logs[kBatch];
    float4 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kTeams;
      logs[i] = split < splits ? *a.log_weights.at(request, head, split) : -INFINITY;
      parts[i] = split < splits
                     ? as_floats(load16(a.sums.at(request, head, split, block * kColumns + column)))
                     : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float new_best = fmaxf(best, logs[i]), old = exp2f(best - new_best),
                  own = exp2f(logs[i] - new_best);
      const float4 p = parts[i];
      sum = {sum.x * old + p.x * own, sum.y * old + p.y * own, sum.z * old + p.z * own,
             sum.w * old + p.w * own};
      weight = weight * old + own;
      best = new_best;
    }
  }
  *reinterpret_cast<float4*>(&team_sums[team][column]) = sum;
  if (column == 0) team_best[team] = best, team_weights[team] = weight;
  __syncthreads();

  if (thread < kColumns) {
    for (const float other : team_best) best = fmaxf(best, other);
    float merged = 0, total = 0;
    for (int i = 0; i < kTeams; ++i) {
      const float factor = exp2f(team_best[i] - best);
      merged += factor * team_sums[i][thread], total += factor * team_weights[i];
    }
    latent[thread] = __fdividef(merged, total);
  }
  __syncthreads();

  Eight x;
  for (int i = 0; i < 8; ++i) x.x[i] = latent[8 * part + i];
  float partial = 0;
#pragma unroll
  for (int i = 0; i < kCluster; ++i) {
    const float product = lane_sum<8>(x.dot(v_up[i]));
    if (i == part) partial = product;
  }
  bells[0].send(part, &partials[block][row], partial);
  if (thread >= kOwned) return;
  bells[0].wait(0);
  float total = 0;
  for (int i = 0; i < kCluster; ++i) total += partials[i][thread];
  *a.out.at(request, value) = round_bf16(total) * round_bf16(sigmoid(gate));
}

void mla_output(TensorView sums, TensorView log_weights, TensorView kv_lens, TensorView v_up,
                TensorView gate, TensorView out, bool pdl) {
  const int requests = sums.size(0), heads = sums.size(1), splits = sums.size(2);
  const Arguments a{view<float>(sums, "sums", {requests, heads, splits, kLatent}),
                    view<float>(log_weights, "log_weights", {requests, heads, splits}, 4),
                    Lengths(kv_lens, requests),
                    view<bf16>(v_up, "v_up", {heads, kValues, kLatent}),
                    view<bf16>(gate, "gate", {requests, heads * kValues}, 2),
                    view<bf16>(out, "out", {requests, heads * kValues})};
  const Grid grid{dim3(kCluster, heads, requests), kThreads, kCluster};
  launch(mla_output_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_output, mla_output);
