#include "lamport.cuh"

constexpr int kThreads = 256;

struct Arguments {
  Inbox inbox;
  View<uint4, 2> out;
};

__global__ void __launch_bounds__(kThreads) gather_kernel(const Arguments a) {
  pdl_wait();
  pdl_launch_dependents();
  const int token = blockIdx.x, vector = blockIdx.y * kThreads + threadIdx.x;
  if (vector >= a.out.size[1]) return;
  const int each = a.inbox.vectors();
  *a.out.at(token, vector) = a.inbox.take(token, vector / each, vector % each);
}

void gather(TensorView parts, int timeout_ms, TensorView out, bool pdl) {
  REQUIRE(parts.dtype() == out.dtype()) << "the inbox and the result differ in dtype";
  const Inbox inbox{vectors_of(parts, "inbox", {-1, -1, -1}), timeout_ms};
  const Arguments a{inbox,
                    vectors_of(out, "out", {inbox.tokens(), inbox.ranks() * int(parts.size(2))})};
  const dim3 blocks(inbox.tokens(), ceil_div(a.out.size[1], kThreads));
  launch(gather_kernel, {blocks, kThreads}, out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather, gather);
