#include "common.cuh"

constexpr int kThreads = 128, kEach = 4;

struct Arguments {
  View<int, 1> x;
  View<int, 2> out;
  int shift;
};

__global__ void __launch_bounds__(kThreads) echo_kernel(const Arguments a) {
  pdl_wait();
  pdl_launch_dependents();
  const int size = a.x.size[0], first = 4 * (blockIdx.x * kEach * kThreads + threadIdx.x);
  const int back = size - blockIdx.y * a.shift % size;
  uint4 batch[kEach];
  for (int i = 0; i < kEach; ++i)
    batch[i] = load16(a.x.at((first + 4 * kThreads * i + back) % size));
  for (int i = 0; i < kEach; ++i) {
    if (const int word = first + 4 * kThreads * i; word < size)
      store16(a.out.at(blockIdx.y, word), batch[i]);
  }
}

void echo(TensorView x, TensorView out, int shift, bool pdl) {
  const int size = x.size(0);
  REQUIRE(size % 4 == 0 && shift % 4 == 0) << "rows must be whole 16-byte vectors";
  const Arguments a{view<int>(x, "x", {size}), view<int>(out, "out", {-1, size}), shift};
  launch(echo_kernel, {dim3(ceil_div(size, 4 * kEach * kThreads), out.size(0)), kThreads},
         x.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(echo, echo);
