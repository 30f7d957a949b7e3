#include "common.cuh"

constexpr int kThreads = 64;

struct Arguments {
  View<bf16, 2> gate_up, out;
  Situ situ;
};

__global__ void __launch_bounds__(kThreads) situ_kernel(const Arguments a) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x, width = a.out.size[1];
  const int column = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (column >= width) return;
  const bf16* gate = a.gate_up.at(token, column);
  store16(a.out.at(token, column), a.situ(load16(gate), load16(gate + width)));
}

void situ(TensorView gate_up, double gate_limit, double up_limit, TensorView out, bool pdl) {
  const int tokens = out.size(0), width = out.size(1);
  REQUIRE(width % 8 == 0) << "the width must be whole 16-byte vectors";
  const Arguments a{view<bf16>(gate_up, "gate_up", {tokens, 2 * width}),
                    view<bf16>(out, "out", {tokens, width}),
                    {float(gate_limit), float(up_limit)}};
  launch(situ_kernel, {dim3(tokens, ceil_div(width, 8 * kThreads)), kThreads}, out.device(), pdl,
         a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(situ, situ);
