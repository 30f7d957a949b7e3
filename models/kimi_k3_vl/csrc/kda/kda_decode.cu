// A cluster of four blocks takes one head of one request. Each block holds 32 value rows of the
// state in registers, loaded before the projection is ready, and prepares 32 channels of q, k and
// the decay for all four.
#include "cluster.cuh"
#include "kda_step.cuh"

constexpr int kCluster = 4, kThreads = 128, kRows = kDim / kCluster;
// A block's life is mostly latency, which leaves memory idle in a step of many waves. So it
// prefetches the state of the block this many later, which is about one wave.
constexpr int kBlocksAhead = 512;

struct Arguments : KdaStep {
  using KdaStep::KdaStep;
  int requests_ahead = ceil_div(kBlocksAhead, decay_rate.size[0] * kCluster);
};

__global__ void __launch_bounds__(kThreads, 5) kda_decode_kernel(const Arguments a) {
  __shared__ MBarrier barriers[2];
  __shared__ alignas(16) float keyed[3][kDim];  // q, k, decay
  __shared__ alignas(16) float values[kRows], outputs[kDim];
  pdl_launch_dependents();
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int head = blockIdx.y, request = blockIdx.z, width = a.f_b.size[0];
  const int base = blockIdx.x * kRows, first = head * kDim + base, slot = *a.slots.at(request);

  const int later = request + a.requests_ahead;
  if (thread == 0 && later < gridDim.z) {
    prefetch_l2(a.state.at(*a.slots.at(later), head, base), kRows * kDim * sizeof(float));
  }

  // For the recurrence, 8 lanes share a row and each thread has two rows.
  const int row = thread / 8, key = thread % 8;
  float4 state[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* place = a.state.at(slot, head, base + row + i / 4 * 16, 4 * key + i % 4 * 32);
    state[i / 4][i % 4] = as_floats(load16(place));
  }
  // For the decay, 4 lanes share a row of f_b.
  const int decay_row = thread / 4, part = thread % 4;
  uint4 f_b[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) f_b[i] = load16(a.f_b.at(first + decay_row, 8 * part + 32 * i));
  const float dt_bias = *a.dt_bias.at(first + decay_row), rate = *a.decay_rate.at(head);
  // Warps 0 to 2 convolve q, k and v, and warp 3 takes the output gate, which follows them.
  const int channel = warp * width + first + lane;
  bf16* window = a.windows.at(slot, channel);
  const float norm = *a.norm.at(base + lane);
  float4 taps{};
  bf16 history[kTaps - 1] = {};
  if (warp < 3) {
    taps = as_floats(load16(a.conv.at(channel)));
    for (int i = 0; i < kTaps - 1; ++i) history[i] = window[i];
  }
  init_barriers(barriers);
  if (thread == 0) {
    barriers[0].expect(sizeof(keyed));
    barriers[1].expect(sizeof(outputs));
  }
  pdl_wait();

  const bf16* projected = a.projected.at(request);
  const bf16 input = projected[channel], raw_beta = projected[4 * width + kDim + head];
  uint4 f_a[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) f_a[i] = load16(projected + 4 * width + 8 * part + 32 * i);
  if (warp < 3) {
    const float mixed = dot(taps, {history[0], history[1], history[2], input});
    const float activated = round_bf16(mixed * sigmoid(mixed));
    if (warp == 2) values[lane] = activated;
    for (int block = 0; block < (warp < 2 ? kCluster : 0); ++block) {
      barriers[0].send(block, &keyed[warp][base + lane], activated);
    }
    window[0] = history[1], window[1] = history[2], window[2] = input;
  }
  float f = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) f += Float8(f_b[i]).dot(f_a[i]);
  const float log_decay = a.decay_bound * sigmoid(rate * (round_bf16(lane_sum<4>(f)) + dt_bias));
  barriers[0].send(part, &keyed[2][base + decay_row], __expf(log_decay));
  __syncthreads();
  barriers[0].wait(0);

  // With S already decayed: S' = S + u·kᵀ, so S'q = Sq + u·(k·q). q and k are normalised last.
  float4 k[4];
  float qq = 0, kk = 0, kq = 0, sk[2] = {}, sq[2] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    auto read = [&](int which) { return reinterpret_cast<float4*>(keyed[which])[key + 8 * i]; };
    const float4 q = read(0), decay = read(2);
    k[i] = read(1);
    qq += dot(q, q), kk += dot(k[i], k[i]), kq += dot(k[i], q);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float4& s = state[j][i];
      s = decayed(s, decay);
      sk[j] += dot(s, k[i]), sq[j] += dot(s, q);
    }
  }
  const float k_scale = rsqrtf(lane_sum<8>(kk) + 1e-6f), beta = sigmoid(raw_beta);
  const float q_scale = rsqrtf(lane_sum<8>(qq) + 1e-6f) * rsqrtf(kDim);
  kq = lane_sum<8>(kq);
  float u[2];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    u[j] = beta * (values[row + 16 * j] - lane_sum<8>(sk[j]) * k_scale) * k_scale;
    const float o = round_bf16((lane_sum<8>(sq[j]) + u[j] * kq) * q_scale);
    if (key < kCluster) barriers[1].send(key, &outputs[base + row + 16 * j], o);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float* place = a.state.at(slot, head, base + row + i / 4 * 16, 4 * key + i % 4 * 32);
    *reinterpret_cast<float4*>(place) = moved(state[i / 4][i % 4], u[i / 4], k[i % 4]);
  }

  if (warp < 3) return;
  barriers[1].wait(0);
  const float4 o = reinterpret_cast<float4*>(outputs)[lane];
  const float factor = rsqrtf(lane_sum(dot(o, o)) / kDim + a.eps);
  *a.out.at(request, first + lane) = outputs[base + lane] * factor * norm * sigmoid(input);
}

void kda_decode(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
                TensorView dt_bias, TensorView norm, double decay_bound, double eps,
                TensorView windows, TensorView state, TensorView slots, TensorView out, bool pdl) {
  const Arguments a(projected, conv, f_b, decay_rate, dt_bias, norm, decay_bound, eps, windows,
                    state, slots, out);
  const int requests = out.size(0), heads = decay_rate.size(0);
  REQUIRE(slots.size(0) == requests) << "every request must have one row";
  const Grid grid{dim3(kCluster, heads, requests), kThreads, kCluster};
  launch(kda_decode_kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_decode, kda_decode);
