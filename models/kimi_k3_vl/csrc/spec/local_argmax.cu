#include "argmax.cuh"

constexpr int kThreads = 1024, kAtOnce = 3;

struct Arguments {
  View<float, 2> logits, bias;
  int first_id, vocab_size;
  View<uint4, 2> rows;
  View<int64_t, 1> offsets;
};

__global__ void __launch_bounds__(kThreads) local_argmax_kernel(const Arguments a) {
  __shared__ float logits[32];
  __shared__ int ids[32];
  const int row = blockIdx.x, thread = threadIdx.x, width = a.logits.size[1];
  const bool sends = thread < a.offsets.size[0];
  const int64_t offset = sends ? *a.offsets.at(thread) : 0;
  pdl_wait();
  pdl_launch_dependents();

  Candidate best;
  for (int first = 4 * thread; first < width; first += 4 * kThreads * kAtOnce) {
    float4 base[kAtOnce] = {}, bias[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + 4 * kThreads * i;
      if (column < width) base[i] = as_floats(load16(a.logits.at(row, column)));
      if (column < width && a.bias.data) bias[i] = as_floats(load16(a.bias.at(row, column)));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float sums[4] = {base[i].x + bias[i].x, base[i].y + bias[i].y, base[i].z + bias[i].z,
                             base[i].w + bias[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = first + 4 * kThreads * i + j, id = a.first_id + column;
        const float logit = id >= a.vocab_size ? -INFINITY : isnan(sums[j]) ? INFINITY : sums[j];
        if (column < width) best.meet({logit, id});
      }
    }
  }
  best.meet_warp();
  if (thread % 32 == 0) logits[thread / 32] = best.logit, ids[thread / 32] = best.id;
  __syncthreads();
  if (thread >= 32) return;
  best = {logits[thread], ids[thread]};
  best.meet_warp();
  if (sends) store_relaxed(a.rows.at(row) + offset / 16, best.sendable());
}

void local_argmax(TensorView logits, MaybeTensor bias, int first_id, int vocab_size,
                  TensorView rows, TensorView offsets, bool pdl) {
  const int count = logits.size(0), width = logits.size(1);
  view<float>(rows, "outbox", {-1, 4});
  const Arguments a{view<float>(logits, "logits", {count, width}),
                    view<float>(bias, "bias", {count, width}),
                    first_id,
                    vocab_size,
                    vectors_of(rows, "outbox", {-1, -1}),
                    view<int64_t>(offsets, "offsets", {-1}, 8)};
  REQUIRE(width % 4 == 0) << "a share must be whole 16-byte vectors";
  REQUIRE(count <= a.rows.size[0] && a.offsets.size[0] <= 32) << "the rows do not fit the outbox";
  launch(local_argmax_kernel, {dim3(count), kThreads}, rows.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(local_argmax, local_argmax);
