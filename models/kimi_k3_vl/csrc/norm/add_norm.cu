#include "cluster.cuh"
#include "lamport.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 2> residual, out;
  View<bf16, 1> norm;
  float eps;
};

__global__ void __launch_bounds__(256, 2) add_norm_kernel(const Arguments a) {
  pdl_launch_dependents();
  ClusterReduce reduce;
  const int hidden = a.norm.size[0], column = reduce.column;
  const bool active = column < hidden, adds = active && a.residual.data;
  const uint4 weight = active ? load16(a.norm.at(column)) : uint4{};
  pdl_wait();
  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    const uint4 before = adds ? load16(a.residual.at(token, column)) : uint4{};
    Float8 total = active ? a.inbox.sum(token, column / 8) : Float8{};
    total.add(before);
    const uint4 after = total.packed();
    total = after;
    const float squares = reduce.sum(total.dot(total));
    if (!active) continue;
    store16(a.out.at(token, column), total.normed(squares, hidden, a.eps, weight));
    if (adds) store16(a.residual.at(token, column), after);
    a.inbox.reset(token, column / 8);
  }
}

void add_norm(TensorView parts, int timeout_ms, MaybeTensor residual, TensorView norm, double eps,
              TensorView out, bool pdl) {
  const int tokens = out.size(0), hidden = norm.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens, hidden),
                    view<bf16>(residual, "residual", {tokens, hidden}),
                    view<bf16>(out, "out", {tokens, hidden}), view<bf16>(norm, "norm", {hidden}),
                    float(eps)};
  launch(add_norm_kernel, ClusterReduce::grid(hidden, tokens), out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_norm, add_norm);
