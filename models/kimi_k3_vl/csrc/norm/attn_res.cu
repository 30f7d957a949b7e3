// The block residuals are blended while the sublayer's output is still on its way. What is left
// after it arrives is one sum over the row: the final blend is a·frozen + b·total, so its norm
// follows from |frozen|², |total|² and frozen·total.
#include "cluster.cuh"
#include "lamport.cuh"

struct Arguments {
  Inbox inbox;
  View<bf16, 2> prefix, updated, out, tap;
  View<bf16, 3> block_residuals;
  View<float, 1> query;
  View<bf16, 1> norm;
  float eps;
  bool tap_blend;  // or else the running sum
};

// A softmax-weighted sum that is not yet divided by its weight.
struct Blend {
  Float8 sum;
  float row_max = -INFINITY, weight = 0;

  // Makes room for a source, and returns the factors of the sum so far and of that source.
  __device__ float2 admit(float score) {
    const float new_max = fmaxf(row_max, score);
    const float2 factors{__expf(row_max - new_max), __expf(score - new_max)};
    row_max = new_max;
    weight = weight * factors.x + factors.y;
    return factors;
  }
};

template <int kThreads, int kBlocksAtOnce, int kPartsAtOnce>
__global__ void __launch_bounds__(kThreads, kThreads > 256 ? 1 : 2)
    attn_res_kernel(const Arguments a) {
  const int hidden = a.query.size[0], column = ClusterReduce::first_column(),
            count = a.block_residuals.size[0];
  const bool active = column < hidden;
  const Float8 query = active ? Float8::load(a.query.at(column)) : Float8{};
  const uint4 norm = active && a.norm.data ? load16(a.norm.at(column)) : uint4{};
  auto score = [&](float squares, float dot) { return dot * rsqrtf(squares / hidden + a.eps); };
  ClusterReduce reduce;
  if (!a.inbox.timeout_ms) pdl_wait();

  for (int token = blockIdx.y; token < a.inbox.tokens(); token += gridDim.y) {
    const uint4 prefix = active && a.prefix.data ? load16(a.prefix.at(token, column)) : uint4{};
    Blend frozen;
    for (int first = 0; first < count; first += kBlocksAtOnce) {
      uint4 rows[kBlocksAtOnce];
      float4 sums[kBlocksAtOnce / 2];
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; ++i) {
        rows[i] = active && first + i < count
                      ? load16(a.block_residuals.at(first + i, token, column))
                      : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; i += 2) {
        const Float8 x = rows[i], y = rows[i + 1];
        sums[i / 2] = {x.dot(x), x.dot(query), y.dot(y), y.dot(query)};
      }
      reduce.sum(sums);
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; ++i) {
        if (first + i >= count) break;
        const float4 s = sums[i / 2];
        const float2 factors = frozen.admit(i % 2 ? score(s.z, s.w) : score(s.x, s.y));
        frozen.sum.scale(factors.x);
        frozen.sum.add(rows[i], factors.y);
      }
    }

    pdl_launch_dependents();  // not sooner, so that its weights do not hold up the loads above
    Float8 total = active ? a.inbox.sum<kPartsAtOnce>(token, column / 8) : Float8{};
    if (a.prefix.data) total.add(prefix);
    const uint4 updated = total.packed();
    total = updated;
    Float8& blend = frozen.sum;
    float4 sums[1] = {{total.dot(total), total.dot(query), blend.dot(blend), blend.dot(total)}};
    reduce.sum(sums);
    const float4 s = sums[0];
    const float2 factors = frozen.admit(score(s.x, s.y));
    const float old = __fdividef(factors.x, frozen.weight),
                own = __fdividef(factors.y, frozen.weight);
    blend.scale(old);
    blend.add(total, own);
    const float squares = fmaxf(0, old * old * s.z + 2 * old * own * s.w + own * own * s.x);
    const uint4 mixture = blend.packed();
    const uint4 out = a.norm.data ? Float8(mixture).normed(squares, hidden, a.eps, norm) : mixture;

    if (active) a.inbox.reset(token, column / 8);
    pdl_wait();
    if (active) store16(a.out.at(token, column), out);
    if (active && a.updated.data) store16(a.updated.at(token, column), updated);
    if (active && a.tap.data) store16(a.tap.at(token, column), a.tap_blend ? mixture : updated);
  }
}

void attn_res(TensorView parts, int timeout_ms, MaybeTensor prefix, TensorView block_residuals,
              TensorView query, MaybeTensor norm, double eps, MaybeTensor updated, TensorView out,
              MaybeTensor tap, bool tap_blend, int persistent_blocks, bool pdl) {
  const int tokens = out.size(0), hidden = query.size(0);
  const Arguments a{Inbox::of<bf16>(parts, timeout_ms, tokens, hidden),
                    view<bf16>(prefix, "prefix", {tokens, hidden}),
                    view<bf16>(updated, "updated", {tokens, hidden}),
                    view<bf16>(out, "out", {tokens, hidden}),
                    view<bf16>(tap, "tap", {tokens, hidden}),
                    view<bf16>(block_residuals, "block_residuals", {-1, tokens, hidden}),
                    view<float>(query, "query", {hidden}),
                    view<bf16>(norm, "norm", {hidden}),
                    float(eps),
                    tap_blend};
  if (persistent_blocks) {
    const Grid grid = ClusterReduce::grid(hidden, std::min(tokens, persistent_blocks), 1);
    launch(attn_res_kernel<1024, 2, 1>, grid, out.device(), pdl, a);
  } else {
    // Fewer loads in flight take fewer registers, which lets all rows of a wide step run at once.
    auto kernel = a.inbox.ranks() > 1 ? attn_res_kernel<256, 4, 16> : attn_res_kernel<256, 4, 1>;
    launch(kernel, ClusterReduce::grid(hidden, tokens), out.device(), pdl, a);
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attn_res, attn_res);
