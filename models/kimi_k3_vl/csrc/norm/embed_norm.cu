#include "cluster.cuh"

struct Arguments {
  View<int, 1> ids;
  View<bf16, 2> table, embedded, normed;
  View<bf16, 1> norm;
  float eps;
};

__global__ void __launch_bounds__(256) embed_norm_kernel(const Arguments a) {
  ClusterReduce reduce;
  const int hidden = a.norm.size[0];
  const bool active = reduce.column < hidden;
  const uint4 weight = active ? load16(a.norm.at(reduce.column)) : uint4{};
  // This is the step's first launch, so later ones may read the batch's metadata without waiting.
  pdl_wait();
  pdl_launch_dependents();
  for (int token = blockIdx.y; token < a.ids.size[0]; token += gridDim.y) {
    const uint4 row = active ? load16(a.table.at(*a.ids.at(token), reduce.column)) : uint4{};
    const Float8 x = row;
    const float squares = reduce.sum(x.dot(x));
    if (!active) continue;
    store16(a.embedded.at(token, reduce.column), row);
    store16(a.normed.at(token, reduce.column), x.normed(squares, hidden, a.eps, weight));
  }
}

void embed_norm(TensorView ids, TensorView table, TensorView norm, double eps, TensorView embedded,
                TensorView normed, bool pdl) {
  const int tokens = ids.size(0), hidden = norm.size(0);
  const Arguments a{view<int>(ids, "ids", {tokens}, 4),
                    view<bf16>(table, "table", {-1, hidden}),
                    view<bf16>(embedded, "embedded", {tokens, hidden}),
                    view<bf16>(normed, "normed", {tokens, hidden}),
                    view<bf16>(norm, "norm", {hidden}),
                    float(eps)};
  launch(embed_norm_kernel, ClusterReduce::grid(hidden, tokens), ids.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(embed_norm, embed_norm);
