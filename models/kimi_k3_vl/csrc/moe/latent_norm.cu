// Sums the routed latent over the ranks and normalises it, and activates the shared expert.
#include "cluster.cuh"
#include "lamport.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 1> norm;
  View<float, 2> shared;
  View<bf16, 2> out;
  int start;
  float eps;
  Situ situ;
};

__device__ uint4 activation(const Arguments& a, int token, int column) {
  const float* gate = a.shared.at(token, column);
  return a.situ(Float8::load(gate), Float8::load(gate + a.shared.size[1] / 2));
}

__global__ void __launch_bounds__(256, 2) latent_norm_kernel(const Arguments a) {
  if (a.inbox.timeout_ms) pdl_launch_dependents();
  ClusterReduce reduce;
  const int latent = 8 * a.inbox.vectors(), share = a.norm.size[0], width = a.shared.size[1] / 2;
  const int column = reduce.column, stride = 8 * gridDim.x * blockDim.x;
  const bool active = column < latent, mine = active && unsigned(column - a.start) < share;
  const uint4 weight = mine ? load16(a.norm.at(column - a.start)) : uint4{};
  a.inbox.open();

  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    const uint4 early = column < width ? activation(a, token, column) : uint4{};
    const Float8 x = active ? a.inbox.sum(token, column / 8) : Float8{};
    const float squares = reduce.sum(x.dot(x));
    if (active) a.inbox.reset(token, column / 8);
    pdl_wait();
    bf16* out = a.out.at(token);
    if (mine) store16(out + column - a.start, x.normed(squares, latent, a.eps, weight));
    for (int i = max(0, latent - a.start) + column; i < share; i += stride) store16(out + i, {});
    if (column < width) store16(out + share + column, early);
    for (int i = column + stride; i < width; i += stride)
      store16(out + share + i, activation(a, token, i));
  }
}

namespace many_rows {

// A long step's rows are already reduced, and a warp takes each. A cluster only helps with a few.
__global__ void __launch_bounds__(128) latent_norm_kernel(const Arguments a) {
  const int token = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int latent = 8 * a.inbox.vectors(), share = a.norm.size[0], width = a.shared.size[1] / 2;
  a.inbox.open();
  if (token >= a.inbox.tokens()) return;
  const uint4* row = a.inbox.parts.at(token);
  float squares = 0;
#pragma unroll 7
  for (int i = lane; i < latent / 8; i += 32) squares += Float8(row[i]).dot(row[i]);
  for (int i = 8 * lane; i < width; i += 256)
    store16(a.out.at(token, share + i), activation(a, token, i));
  squares = lane_sum(squares);
  for (int i = 8 * lane; i < share; i += 256) {
    const Float8 x = a.start + i < latent ? row[(a.start + i) / 8] : uint4{};
    store16(a.out.at(token, i), x.normed(squares, latent, a.eps, load16(a.norm.at(i))));
  }
}

}  // namespace many_rows

void latent_norm(TensorView parts, int timeout_ms, TensorView norm, int start, double eps,
                 TensorView shared, double gate_limit, double up_limit, TensorView out, bool pdl) {
  const int tokens = out.size(0), share = norm.size(0), width = shared.size(1) / 2;
  REQUIRE(share % 8 == 0 && width % 8 == 0) << "shares must be whole 16-byte vectors";
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens),
                    view<bf16>(norm, "norm", {share}),
                    view<float>(shared, "shared", {tokens, 2 * width}),
                    view<bf16>(out, "out", {tokens, share + width}),
                    start,
                    float(eps),
                    {float(gate_limit), float(up_limit)}};
  if (tokens > 64 && a.inbox.ranks() == 1 && !timeout_ms) {
    launch(many_rows::latent_norm_kernel, {dim3(ceil_div(tokens, 4)), 128}, out.device(), pdl, a);
  } else {
    launch(latent_norm_kernel, ClusterReduce::grid(parts.size(2), tokens), out.device(), pdl, a);
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(latent_norm, latent_norm);
