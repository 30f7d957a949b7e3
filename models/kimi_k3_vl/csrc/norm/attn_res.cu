// The snapshots are blended while the sublayer's output is still on its way. What is left after it
// arrives is one sum over the row: the final blend is a·frozen + b·total, so its norm follows from
// |frozen|², |total|² and frozen·total.
#include "cluster.cuh"
#include "lamport.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 2> prefix, updated, out, tap;
  View<bf16, 3> snapshots;
  View<float, 1> query;
  View<bf16, 1> norm;
  float eps;
  bool tap_blend;  // or else the running sum
};

// A softmax-weighted sum that is not yet divided by its weight.
struct Blend {
  Eight sum;
  float best = -INFINITY, weight = 0;

  // Makes room for a source, and returns the factors of the sum so far and of that source.
  __device__ float2 admit(float score) {
    const float new_best = fmaxf(best, score);
    const float2 factors{__expf(best - new_best), __expf(score - new_best)};
    best = new_best;
    weight = weight * factors.x + factors.y;
    return factors;
  }
};

template <int kThreads, int kSnapshotsAtOnce, int kPartsAtOnce>
__global__ void __launch_bounds__(kThreads, kThreads > 256 ? 1 : 2)
    attn_res_kernel(const Arguments a) {
  const int hidden = a.query.size[0], column = RowTeam::first_column(), count = a.snapshots.size[0];
  const bool active = column < hidden;
  const Eight query = active ? Eight::load(a.query.at(column)) : Eight{};
  const uint4 norm = active && a.norm.data ? load16(a.norm.at(column)) : uint4{};
  auto score = [&](float squares, float dot) { return dot * rsqrtf(squares / hidden + a.eps); };
  RowTeam team;
  if (!a.inbox.timeout_ms) await_predecessor();

  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    const uint4 prefix = active && a.prefix.data ? load16(a.prefix.at(token, column)) : uint4{};
    Blend frozen;
    for (int first = 0; first < count; first += kSnapshotsAtOnce) {
      uint4 rows[kSnapshotsAtOnce];
      float4 sums[kSnapshotsAtOnce / 2];
#pragma unroll
      for (int i = 0; i < kSnapshotsAtOnce; ++i) {
        rows[i] = active && first + i < count ? load16(a.snapshots.at(first + i, token, column))
                                              : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kSnapshotsAtOnce; i += 2) {
        const Eight x = rows[i], y = rows[i + 1];
        sums[i / 2] = {x.dot(x), x.dot(query), y.dot(y), y.dot(query)};
      }
      team.sum(sums);
#pragma unroll
      for (int i = 0; i < kSnapshotsAtOnce; ++i) {
        if (first + i >= count) break;
        const float4 s = sums[i / 2];
        const float2 factors = frozen.admit(i % 2 ? score(s.z, s.w) : score(s.x, s.y));
        frozen.sum.scale(factors.x);
        frozen.sum.add(rows[i], factors.y);
      }
    }

    release_successor();  // not sooner, so that its weights do not hold up the loads above
    Eight total = active ? a.inbox.sum<kPartsAtOnce>(token, column / 8) : Eight{};
    if (a.prefix.data) total.add(prefix);
    const uint4 updated = total.packed();
    total = updated;
    Eight& blend = frozen.sum;
    float4 sums[1] = {{total.dot(total), total.dot(query), blend.dot(blend), blend.dot(total)}};
    team.sum(sums);
    const float4 s = sums[0];
    const float2 factors = frozen.admit(score(s.x, s.y));
    const float old = __fdividef(factors.x, frozen.weight),
                own = __fdividef(factors.y, frozen.weight);
    blend.scale(old);
    blend.add(total, own);
    const float squares = fmaxf(0, old * old * s.z + 2 * old * own * s.w + own * own * s.x);
    const uint4 mixture = blend.packed();
    const uint4 out = a.norm.data ? Eight(mixture).normed(squares, hidden, a.eps, norm) : mixture;

    if (active) a.inbox.empty(token, column / 8);
    await_predecessor();
    if (active) store16(a.out.at(token, column), out);
    if (active && a.updated.data) store16(a.updated.at(token, column), updated);
    if (active && a.tap.data) store16(a.tap.at(token, column), a.tap_blend ? mixture : updated);
  }
}

void attn_res(TensorView parts, int timeout_ms, MaybeTensor prefix, TensorView snapshots,
              TensorView query, MaybeTensor norm, double eps, MaybeTensor updated, TensorView out,
              MaybeTensor tap, bool tap_blend, int persistent_blocks, bool pdl) {
  const int tokens = out.size(0), hidden = query.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens, hidden),
                    view<bf16>(prefix, "prefix", {tokens, hidden}),
                    view<bf16>(updated, "updated", {tokens, hidden}),
                    view<bf16>(out, "out", {tokens, hidden}),
                    view<bf16>(tap, "tap", {tokens, hidden}),
                    view<bf16>(snapshots, "snapshots", {-1, tokens, hidden}),
                    view<float>(query, "query", {hidden}),
                    view<bf16>(norm, "norm", {hidden}),
                    float(eps),
                    tap_blend};
  if (persistent_blocks) {
    const Grid grid = RowTeam::grid(hidden, std::min(tokens, persistent_blocks), 1);
    launch(attn_res_kernel<1024, 2, 1>, grid, out.device(), pdl, a);
  } else {
    // Fewer loads in flight take fewer registers, which lets all rows of a wide step run at once.
    auto kernel = a.inbox.ranks() > 1 ? attn_res_kernel<256, 4, 16> : attn_res_kernel<256, 4, 1>;
    launch(kernel, RowTeam::grid(hidden, tokens), out.device(), pdl, a);
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attn_res, attn_res);
