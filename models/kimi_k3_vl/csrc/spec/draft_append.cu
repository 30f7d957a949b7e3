// A warp takes one head of one token in one layer. Lane i has the pairs that start at channels i
// and i + 32.
#include "draft_paging.cuh"

constexpr int kWarps = 4, kPairs = 2;

struct Arguments {
  View<bf16, 4> projected;  // [tokens, layers, query heads + 2 * KV heads, channels]
  View<bf16, 3> norms;      // [layers, query or key, channels]
  View<float, 1> frequencies;
  DraftPaging paging;
  View<bf16, 3> queries;
  float amplitude, eps;
};

__global__ void __launch_bounds__(32 * kWarps) draft_append_kernel(const Arguments a) {
  pdl_launch_dependents();
  const int token = blockIdx.x, layer = blockIdx.y, lane = threadIdx.x % 32;
  const int head = blockIdx.z * kWarps + threadIdx.x / 32, half = a.paging.dim() / 2;
  const int kv_heads = a.paging.kv_heads(), kv_head = head - (a.projected.size[2] - 2 * kv_heads);
  const bool is_query = kv_head < 0, is_value = kv_head >= kv_heads;
  float2 weight[kPairs] = {}, x[kPairs] = {};
  float frequency[kPairs] = {};
  auto pair_at = [&](const bf16* place) { return float2{float(place[0]), float(place[half])}; };
  for (int i = 0; i < kPairs; ++i) {
    if (lane + 32 * i >= half) break;
    weight[i] = pair_at(a.norms.at(layer, int(!is_query), lane + 32 * i));
    frequency[i] = *a.frequencies.at(lane + 32 * i);
  }
  pdl_wait();
  if (head >= a.projected.size[2]) return;

  float squares = 0;
  for (int i = 0; i < kPairs; ++i) {
    if (lane + 32 * i < half) x[i] = pair_at(a.projected.at(token, layer, head, lane + 32 * i));
    squares += x[i].x * x[i].x + x[i].y * x[i].y;
  }
  const int request = token / a.paging.rows_each;
  const int position = *a.paging.starts.at(request) + token % a.paging.rows_each;
  bf16* out = is_query
                  ? a.queries.at(token, head)
                  : a.paging.pages.at(a.paging.page(request, position / kPageTokens), layer,
                                      kv_head % kv_heads, int(is_value), position % kPageTokens);
  const float factor = rsqrtf(lane_sum(squares) / (2 * half) + a.eps);
  for (int i = 0; i < kPairs; ++i) {
    if (lane + 32 * i >= half) break;
    float2 y = x[i];
    if (!is_value) {
      const float low = round_bf16(weight[i].x * round_bf16(y.x * factor));
      const float high = round_bf16(weight[i].y * round_bf16(y.y * factor));
      float sine, cosine;
      sincosf(position * frequency[i], &sine, &cosine);
      y = {a.amplitude * (low * cosine - high * sine), a.amplitude * (high * cosine + low * sine)};
    }
    out[lane + 32 * i] = bf16(y.x);
    out[lane + 32 * i + half] = bf16(y.y);
  }
}

void draft_append(TensorView projected, TensorView norms, double eps, TensorView frequencies,
                  double amplitude, TensorView pages, int page_stride, TensorView page_table,
                  TensorView starts, MaybeTensor queries, bool pdl) {
  const int tokens = projected.size(0);
  const DraftPaging paging(pages, page_stride, page_table, starts, tokens);
  const int dim = paging.dim(), layers = paging.layers();
  const int query_heads = queries.has_value() ? queries.value().size(1) : 0;
  const int heads = query_heads + 2 * paging.kv_heads();
  REQUIRE(dim <= 64 * kPairs) << "a head of " << dim << " is not supported";
  REQUIRE(layers == 1 || !query_heads) << "queries belong to one layer";
  const Arguments a{view<bf16>(projected, "projected", {tokens, layers, heads, dim}),
                    view<bf16>(norms, "norms", {layers, 2, dim}),
                    view<float>(frequencies, "frequencies", {dim / 2}),
                    paging,
                    view<bf16>(queries, "queries", {tokens, query_heads, dim}),
                    float(amplitude),
                    float(eps)};
  const Grid grid{dim3(tokens, layers, ceil_div(heads, kWarps)), 32 * kWarps};
  launch(draft_append_kernel, grid, projected.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(draft_append, draft_append);
