// A cluster of eight blocks takes one head of one request, 8 tokens at a time. Each block holds 16
// value rows of the state, and prepares q, k and the decay by itself, so that only the
// output's norm crosses blocks. The pools are only read: `kda_commit` replays the record.
#include "kda_step.cuh"
#include "mma.cuh"

constexpr int kCluster = 8, kThreads = kDim, kRows = kDim / kCluster, kTokens = 8, kPasses = 2;

struct Arguments : KdaStep {
  using KdaStep::KdaStep;
  View<float, 3> record;  // [tokens, kPlanes, heads * kDim]
  int tokens_each;
};

struct Shared {
  // Each thread's own state, and its fragments of the channels 32 warp + 8 i + g, wait here.
  float4 state[4][kThreads];
  uint4 f_b[4][4][kThreads];
  alignas(16) float mixed[3][kTokens][kDim];  // q, k, v
  alignas(16) float decay[kTokens][kDim + 4];
  float scales[2][kTokens], beta[kTokens], outputs[kTokens][kRows], innovations[kTokens][kRows];
  float gains[kThreads];  // Each is an output's norm weight times its gate.
  float squares[kPasses][kTokens][kCluster];
  MBarrier barriers[kPasses];
};

__device__ void copy16(void* place, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(place)), "l"(source)
               : "memory");
}

// Runs the recurrence, with 8 lanes to a value row. It leaves the outputs and the innovations.
// Lane i of the 8 stores token i's at the end, so that no branch or store lies between two tokens.
__device__ void recur(Shared& shared, int base, bool goes_on) {
  static_assert(kTokens == 8);
  const int row = threadIdx.x / 8, key = threadIdx.x % 8;
  float outputs[kTokens], own_innovation = 0;
  float4 state[4];
  for (int i = 0; i < 4; ++i) state[i] = shared.state[i][threadIdx.x];
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    auto read = [&](const float* values, int i) {
      return reinterpret_cast<const float4*>(values)[key + 8 * i];
    };
    float4 k[4];
    float sk[4], sq[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      k[i] = read(shared.mixed[1][token], i);
      state[i] = decayed(state[i], read(shared.decay[token], i));
      sk[i] = dot(state[i], k[i]);
    }
    const float k_scale = shared.scales[1][token];
    const float known = lane_sum<8>((sk[0] + sk[1]) + (sk[2] + sk[3])) * k_scale;
    const float innovation = shared.beta[token] * (shared.mixed[2][token][base + row] - known);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      state[i] = moved(state[i], innovation * k_scale, k[i]);
      sq[i] = dot(state[i], read(shared.mixed[0][token], i));
    }
    outputs[token] = (sq[0] + sq[1]) + (sq[2] + sq[3]);
    own_innovation = key == token ? innovation : own_innovation;
  }
  for (int i = 0; i < 4 && goes_on; ++i) shared.state[i][threadIdx.x] = state[i];
  // This butterfly is a reduce-scatter: each round halves the tokens that a lane keeps.
#pragma unroll
  for (int half = kTokens / 2; half; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float low = outputs[i], high = outputs[half + i];
      outputs[i] =
          (key & half ? high : low) + __shfl_xor_sync(kWholeWarp, key & half ? low : high, half);
    }
  }
  shared.outputs[key][row] = round_bf16(outputs[0] * shared.scales[0][key] * rsqrtf(kDim));
  shared.innovations[key][row] = own_innovation;
}

// One pass needs so few registers that a block fits beside the projection, and loads its state
// while that runs.
template <int kCount>
__global__ void __maxnreg__(kCount == 1 ? 104 : 168) kda_verify_kernel(const Arguments a) {
  extern __shared__ __align__(16) uint8_t bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  pdl_launch_dependents();
  const int thread = threadIdx.x, warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
  const int head = blockIdx.y, request = blockIdx.z, width = a.f_b.size[0];
  const int base = blockIdx.x * kRows, first = head * kDim, slot = *a.slots.at(request);

  float dt_bias[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    copy16(&shared.state[i][thread],
           a.state.at(slot, head, base + thread / 8, thread % 8 * 4 + 32 * i));
    const int channel = first + 32 * warp + 8 * i + g;
    dt_bias[i] = *a.dt_bias.at(channel);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      copy16(&shared.f_b[i][j][thread], a.f_b.at(channel, 8 * t + 32 * j));
  }
  float4 taps[3], windows[3];  // These are for this thread's channel of q, k and v.
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const bf16* history = a.windows.at(slot, i * width + first + thread);
    taps[i] = as_floats(load16(a.conv.at(i * width + first + thread)));
    windows[i] = {0, history[0], history[1], history[2]};
  }
  // At the end, a thread has one of this block's channels of one token.
  const int own_token = thread / kRows, own = base + thread % kRows;
  const float rate = *a.decay_rate.at(head), norm = *a.norm.at(own);
  init_barriers(shared.barriers);
  asm volatile("cp.async.wait_all;" ::: "memory");
  pdl_wait();

#pragma unroll 1
  for (int pass = 0; pass < kCount; ++pass) {
    // Tokens past the last repeat it, and are not stored.
    const int start = request * a.tokens_each + pass * kTokens;
    const int count = min(kTokens, a.tokens_each - pass * kTokens);
    auto projected = [&](int token) { return a.projected.at(start + min(token, count - 1)); };
    bf16 inputs[3][kTokens], raw[3];
    uint4 f_a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) f_a[i] = load16(projected(g) + 4 * width + 8 * t + 32 * i);
#pragma unroll
    for (int i = 0; i < 3 * kTokens; ++i) {
      inputs[i % 3][i / 3] = projected(i / 3)[i % 3 * width + first + thread];
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) raw[i] = projected(own_token)[i * width + first + own];
    const bf16 gate = projected(own_token)[3 * width + first + own];
    const bf16 raw_beta = projected(own_token)[4 * width + kDim + head];
    if (thread == 0) shared.barriers[pass].expect(sizeof(shared.squares[pass]));

#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      float4 sums{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 upper = shared.f_b[2 * tile][i][thread],
                    lower = shared.f_b[2 * tile + 1][i][thread];
        mma(sums, {upper.x, lower.x, upper.y, lower.y}, f_a[i].x, f_a[i].y);
        mma(sums, {upper.z, lower.z, upper.w, lower.w}, f_a[i].z, f_a[i].w);
      }
      const float f[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = 2 * tile + i / 2;
        const float log_decay = a.decay_bound * sigmoid(rate * (round_bf16(f[i]) + dt_bias[j]));
        shared.decay[2 * t + i % 2][32 * warp + 8 * j + g] = __expf(log_decay);
      }
    }
#pragma unroll
    for (int i = 0; i < 3 * kTokens; ++i) {
      float4& window = windows[i % 3];
      window = {window.y, window.z, window.w, inputs[i % 3][i / 3]};
      const float mixed = dot(taps[i % 3], window);
      shared.mixed[i % 3][i / 3][thread] = round_bf16(mixed * sigmoid(mixed));
    }
    auto record = [&](int plane) { return a.record.at(start + own_token, plane, first + own); };
    for (int i = 0; i < 3 && own_token < count; ++i) *record(i) = raw[i];
    shared.gains[thread] = norm * sigmoid(gate);
    if (thread % kRows == 0) shared.beta[own_token] = sigmoid(raw_beta);
    __syncthreads();

    // Eight lanes compute the L2 norm of one token's q or k.
    const float* vector = shared.mixed[thread / 64][thread / 8 % kTokens];
    float length = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 x = reinterpret_cast<const float4*>(vector)[thread % 8 + 8 * i];
      length += dot(x, x);
    }
    length = lane_sum<8>(length);
    if (thread % 8 == 0) shared.scales[thread / 64][thread / 8 % kTokens] = rsqrtf(length + 1e-6f);
    __syncthreads();
    recur(shared, base, pass + 1 < kCount);
    __syncthreads();

    const float o = shared.outputs[own_token][own - base], squares = lane_sum<kRows>(o * o);
    if (own - base < kCluster) {
      shared.barriers[pass].send(own - base, &shared.squares[pass][own_token][blockIdx.x], squares);
    }
    if (own_token < count) {
      *record(kRecordedKey) = shared.mixed[1][own_token][own] * shared.scales[1][own_token];
      *record(kRecordedDecay) = shared.decay[own_token][own];
      *record(kRecordedInnovation) = shared.innovations[own_token][own - base];
    }
    shared.barriers[pass].wait(0);
    float total = 0;
    for (const float part : shared.squares[pass][own_token]) total += part;
    const float normed = o * rsqrtf(total / kDim + a.eps) * shared.gains[thread];
    if (own_token < count) *a.out.at(start + own_token, first + own) = normed;
    __syncthreads();
  }
}

void kda_verify(TensorView projected, TensorView conv, TensorView f_b, TensorView decay_rate,
                TensorView dt_bias, TensorView norm, double decay_bound, double eps,
                TensorView windows, TensorView state, TensorView slots, TensorView out,
                TensorView record, bool pdl) {
  Arguments a(projected, conv, f_b, decay_rate, dt_bias, norm, decay_bound, eps, windows, state,
              slots, out);
  const int tokens = out.size(0), requests = slots.size(0), heads = decay_rate.size(0);
  a.record = view<float>(record, "record", {tokens, kPlanes, heads * kDim});
  a.tokens_each = tokens / requests;
  REQUIRE(tokens % requests == 0 && a.tokens_each <= kPasses * kTokens)
      << "every request must have as many rows, and at most " << kPasses * kTokens;
  const Grid grid{dim3(kCluster, heads, requests), kThreads, kCluster, sizeof(Shared)};
  const auto kernel = a.tokens_each <= kTokens ? kda_verify_kernel<1> : kda_verify_kernel<kPasses>;
  launch(kernel, grid, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_verify, kda_verify);
