#include "cluster.cuh"
#include "mailbox.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 1> norm;
  View<float, 2> shared;
  View<bf16, 2> out;
  int start;
  float eps;
  Situ situ;
};

__global__ void __launch_bounds__(256, 2) latent_norm_kernel(const Arguments a) {
  if (a.inbox.patience_ms) release_successor();
  RowTeam team;
  const int latent = 8 * a.inbox.vectors(), share = a.norm.size[0], width = a.shared.size[1] / 2;
  const int column = team.column, stride = 8 * gridDim.x * blockDim.x;
  const bool active = column < latent, mine = active && unsigned(column - a.start) < share;
  const uint4 weight = mine ? load16(a.norm.at(column - a.start)) : uint4{};
  a.inbox.open();

  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    auto activation = [&](int i) {
      return a.situ(Eight::load(a.shared.at(token, i)), Eight::load(a.shared.at(token, width + i)));
    };
    const uint4 early = column < width ? activation(column) : uint4{};
    const Eight x = active ? a.inbox.sum(token, column / 8) : Eight{};
    const float squares = team.sum(x.dot(x));
    if (active) a.inbox.empty(token, column / 8);
    await_predecessor();
    bf16* out = a.out.at(token);
    if (mine) store16(out + column - a.start, x.normed(squares, latent, a.eps, weight));
    for (int i = max(0, latent - a.start) + column; i < share; i += stride) store16(out + i, {});
    if (column < width) store16(out + share + column, early);
    for (int i = column + stride; i < width; i += stride) store16(out + share + i, activation(i));
  }
}

void latent_norm(TensorView parts, int patience_ms, TensorView norm, int start, double eps,
                 TensorView shared, double gate_limit, double up_limit, TensorView out, bool pdl) {
  const int tokens = out.size(0), share = norm.size(0), width = shared.size(1) / 2;
  REQUIRE(share % 8 == 0 && width % 8 == 0) << "shares must be whole 16-byte vectors";
  const Arguments a{Inbox::of<bf16>(parts, patience_ms, tokens),
                    view<bf16>(norm, "norm", {share}),
                    view<float>(shared, "shared", {tokens, 2 * width}),
                    view<bf16>(out, "out", {tokens, share + width}),
                    start,
                    float(eps),
                    {float(gate_limit), float(up_limit)}};
  launch(latent_norm_kernel, RowTeam::grid(parts.size(2), tokens), out.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(latent_norm, latent_norm);
