// Rounds the latent in a rank's part of the MoE's front, and copies the logits beside it.
#include "common.cuh"

constexpr int kThreads = 128;

struct Arguments {
  View<float, 2> front;
  View<int, 2> out;
  int latent_vectors;  // These lead each row of `out`.
};

// A thread writes one 16-byte vector.
__global__ void __launch_bounds__(kThreads) pack_front_kernel(const Arguments a) {
  const int vectors = a.out.size[1] / 4, index = blockIdx.x * kThreads + threadIdx.x;
  const int token = index / vectors, vector = index % vectors;
  pdl_wait();
  pdl_launch_dependents();
  if (token >= a.out.size[0]) return;
  const uint4 v = vector < a.latent_vectors
                      ? Float8::load(a.front.at(token, 8 * vector)).packed()
                      : load16(a.front.at(token, 4 * (vector + a.latent_vectors)));
  store16(a.out.at(token, 4 * vector), v);
}

void pack_front(TensorView front, int latent_share, TensorView out, bool pdl) {
  const int tokens = front.size(0), words = front.size(1) - latent_share / 2;
  REQUIRE(latent_share % 8 == 0 && words % 4 == 0) << "shares must be whole 16-byte vectors";
  const Arguments a{view<float>(front, "front", {tokens, -1}),
                    view<int>(out, "out", {tokens, words}), latent_share / 8};
  launch(pack_front_kernel, {dim3(ceil_div(tokens * (words / 4), kThreads)), kThreads},
         out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(pack_front, pack_front);
