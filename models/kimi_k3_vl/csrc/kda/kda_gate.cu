// KDA's gated norm, in place. Half a warp takes one head of one token.
#include "kda_step.cuh"

constexpr int kThreads = 256, kLanes = kDim / 8;

struct Arguments {
  View<bf16, 2> out, gate;
  View<float, 1> norm;
  float eps;
};

__global__ void __launch_bounds__(kThreads) kda_gate_kernel(const Arguments a) {
  const int vector = blockIdx.x * kThreads + threadIdx.x, each = a.out.size[1] / 8;
  const int token = vector / each, column = vector % each * 8;
  const bool active = token < a.out.size[0];
  const Float8 norm = Float8::load(a.norm.at(column % kDim));
  pdl_wait();
  pdl_launch_dependents();
  Float8 x = active ? load16(a.out.at(token, column)) : uint4{};
  const Float8 gate = active ? load16(a.gate.at(token, column)) : uint4{};
  const float factor = rsqrtf(lane_sum<kLanes>(x.dot(x)) / kDim + a.eps);
  for (int i = 0; i < 8; ++i) x.x[i] *= factor * norm.x[i] * sigmoid(gate.x[i]);
  if (active) store16(a.out.at(token, column), x.packed());
}

void kda_gate(TensorView out, TensorView gate, TensorView norm, double eps, bool pdl) {
  const int tokens = out.size(0), width = out.size(1);
  REQUIRE(width % kDim == 0) << "a row must be whole heads";
  const Arguments a{view<bf16>(out, "out", {tokens, width}),
                    view<bf16>(gate, "gate", {tokens, width}), view<float>(norm, "norm", {kDim}),
                    float(eps)};
  launch(kda_gate_kernel, {dim3(ceil_div(tokens * (width / 8), kThreads)), kThreads}, out.device(),
         pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kda_gate, kda_gate);
