// A block replays one request's kept rows into 32 value rows of one head of one layer.
#include <tvm/ffi/container/array.h>

#include "kda_step.cuh"

constexpr int kThreads = 256, kRows = kThreads / 8, kMaxLayers = 96;

using Tensors = tvm::ffi::Array<tvm::ffi::Tensor>;

// A host may keep each layer's pools anywhere.
struct Pools {
  bf16* windows;
  float* state;
  int64_t windows_stride, state_stride;  // between slots
};

struct Arguments {
  View<float, 4> records;  // [layers, tokens, kPlanes, heads * kDim]
  View<int, 1> slots, kept;
  Pools pools[kMaxLayers];
};

__global__ void __launch_bounds__(kThreads) kda_commit_kernel(const __grid_constant__ Arguments a) {
  pdl_wait();
  const int thread = threadIdx.x, request = blockIdx.y, layer = blockIdx.z;
  const int value = blockIdx.x * kRows + thread / 8, width = a.records.size[3];
  const int key = value / kDim * kDim + thread % 8 * 4,
            start = request * (a.records.size[1] / gridDim.y);
  const int slot = *a.slots.at(request), kept = *a.kept.at(request);
  const Pools& pools = a.pools[layer];

  float* row = pools.state + slot * pools.state_stride + value * kDim + thread % 8 * 4;
  float4 state[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) state[i] = as_floats(load16(row + 32 * i));
  for (int token = start; token < start + kept; ++token) {
    const float innovation = *a.records.at(layer, token, int{kRecordedInnovation}, value);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto read = [&](int plane) {
        return *reinterpret_cast<const float4*>(a.records.at(layer, token, plane, key + 32 * i));
      };
      state[i] = moved(decayed(state[i], read(kRecordedDecay)), innovation, read(kRecordedKey));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) *reinterpret_cast<float4*>(row + 32 * i) = state[i];

  if (thread >= 3 * kRows) return;
  const int plane = thread / kRows, channel = blockIdx.x * kRows + thread % kRows;
  bf16* window =
      pools.windows + slot * pools.windows_stride + (plane * width + channel) * (kTaps - 1);
  for (int i = 0; i < kTaps - 1; ++i) {
    const int token = kept + i - (kTaps - 1);
    window[i] =
        token < 0 ? window[kept + i] : bf16(*a.records.at(layer, start + token, plane, channel));
  }
}

void kda_commit(TensorView records, Tensors windows, Tensors states, TensorView slots,
                TensorView kept, bool pdl) {
  const int layers = states.size(), requests = slots.size(0), width = records.size(3);
  Arguments a{view<float>(records, "records", {layers, -1, kPlanes, width}),
              view<int>(slots, "slots", {requests}, 4), view<int>(kept, "kept", {requests}, 4)};
  REQUIRE(records.size(1) % requests == 0) << "every request must have as many rows";
  for (int first = 0; first < layers; first += kMaxLayers) {
    const int count = std::min(kMaxLayers, layers - first);
    for (int i = 0; i < count; ++i) {
      const tvm::ffi::Tensor conv = windows[first + i], state = states[first + i];
      const auto w = view<bf16>(TensorView(conv), "a conv pool", {-1, 3 * width, kTaps - 1}, 2);
      const auto s = view<float>(TensorView(state), "a state pool", {-1, width / kDim, kDim, kDim});
      REQUIRE(w.stride[1] == kTaps - 1 && s.stride[2] == kDim &&
              (width == kDim || s.stride[1] == kDim * kDim))
          << "a slot must be dense";
      a.pools[i] = {w.data, s.data, w.stride[0], s.stride[0]};
    }
    launch(kda_commit_kernel, {dim3(width / kRows, requests, count), kThreads}, records.device(),
           pdl, a);
    a.records.data += count * a.records.stride[0];
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_commit, kda_commit);
