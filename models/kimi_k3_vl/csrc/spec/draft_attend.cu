// Flash attention over a run of pages. The queries of a KV head are its group's heads in every row
// of a request's block, and each warp takes 16 of them. `draft_merge` merges the runs.
#include "draft_paging.cuh"
#include "mma.cuh"

constexpr int kThreads = 128, kQueries = 64;
constexpr float kLowest = -1e30f;  // finite, so that a run without a visible key needs no case

struct Arguments {
  View<bf16, 3> queries;
  DraftPaging paging;
  View<float, 4> sums;  // [tokens, heads, splits, channels], each a softmax of its own
  View<float, 3> lse;   // base 2
  int behind, ahead;    // the furthest keys that a query sees
  float scale;          // includes log2(e)
};

template <int kDim>
__global__ void __launch_bounds__(kThreads) draft_attend_kernel(const Arguments a) {
  constexpr int kVectors = kDim / 8, kLoads = 2 * kPageTokens * kVectors / kThreads;
  __shared__ __align__(16) bf16 tile[2 * kPageTokens][kDim + 8];  // keys, then values
  pdl_launch_dependents();
  pdl_wait();
  const int thread = threadIdx.x, lane = thread % 32, g = lane / 4, t = lane % 4;
  const int kv_heads = a.paging.kv_heads(), group = a.queries.size[1] / kv_heads;
  const int split = blockIdx.x, request = blockIdx.y / kv_heads, kv_head = blockIdx.y % kv_heads;
  const int rows = a.paging.rows_each, start = *a.paging.starts.at(request), end = start + rows;
  const int oldest = max(0, start - a.behind) / kPageTokens, pages = ceil_div(end, kPageTokens);
  const int pages_each = ceil_div(pages - oldest, gridDim.x);
  const int first = oldest + split * pages_each, last = min(pages, first + pages_each);

  // Rows past the end may hold NaN, which a weight of zero would not remove.
  uint4 upcoming[kLoads];
  auto fetch = [&](int page) {
    const bf16* source = a.paging.pages.at(a.paging.page(request, page), 0, kv_head);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = i * kThreads + thread;
      const bool exists = page * kPageTokens + vector / kVectors % kPageTokens < end;
      upcoming[i] = exists ? load16(source + 8 * vector) : uint4{};
    }
  };
  if (first < last) fetch(first);

  // A lane holds parts of two queries: rows g and g + 8 of its warp's mma.
  bool live[2];
  int row[2], head[2];
  uint32_t query[2][kDim / 8];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int index = blockIdx.z * kQueries + thread / 32 * 16 + g + 8 * h;
    row[h] = index / group, head[h] = kv_head * group + index % group, live[h] = row[h] < rows;
    const bf16* source = a.queries.at(request * rows + row[h], head[h], 2 * t);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      query[h][i] = live[h] ? *reinterpret_cast<const uint32_t*>(source + 8 * i) : 0;
    }
  }

  float4 sums[kDim / 8] = {};
  float row_max[2] = {kLowest, kLowest}, row_sum[2] = {};
  for (int page = first; page < last; ++page) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = i * kThreads + thread;
      store16(&tile[vector / kVectors][vector % kVectors * 8], upcoming[i]);
    }
    __syncthreads();
    if (page + 1 < last) fetch(page + 1);

    float scores[2][kPageTokens / 4], rescale[2];
#pragma unroll
    for (int n = 0; n < kPageTokens / 8; ++n) {
      float4 c = {};
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 4) {
        const uint4 k = load_matrices(&tile[8 * n + lane % 8][8 * i + lane / 8 * 8]);
        mma(c, {query[0][i], query[1][i], query[0][i + 1], query[1][i + 1]}, k.x, k.y);
        mma(c, {query[0][i + 2], query[1][i + 2], query[0][i + 3], query[1][i + 3]}, k.z, k.w);
      }
      scores[0][2 * n] = c.x, scores[0][2 * n + 1] = c.y;
      scores[1][2 * n] = c.z, scores[1][2 * n + 1] = c.w;
    }

    uint32_t p[2][kPageTokens / 8];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float new_max = row_max[h];
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        const int key = page * kPageTokens + i / 2 * 8 + 2 * t + i % 2;
        const int distance = start + row[h] - key;
        const bool visible = key < end && distance <= a.behind && -distance <= a.ahead;
        scores[h][i] = visible ? scores[h][i] * a.scale : -INFINITY;
        new_max = fmaxf(new_max, scores[h][i]);
      }
      for (int step : {1, 2}) {
        new_max = fmaxf(new_max, __shfl_xor_sync(kWholeWarp, new_max, step));
      }
      rescale[h] = exp2f(row_max[h] - new_max);
      row_max[h] = new_max;
      row_sum[h] *= rescale[h];
#pragma unroll
      for (int n = 0; n < kPageTokens / 8; ++n) {
        const float low = exp2f(scores[h][2 * n] - new_max);
        const float high = exp2f(scores[h][2 * n + 1] - new_max);
        row_sum[h] += low + high;
        p[h][n] = pack_bf16(low, high);
      }
    }

#pragma unroll
    for (float4& s : sums)
      s = {s.x * rescale[0], s.y * rescale[0], s.z * rescale[1], s.w * rescale[1]};
#pragma unroll
    for (int n = 0; n < kPageTokens / 8; n += 2) {
      const uint4 weights{p[0][n], p[1][n], p[0][n + 1], p[1][n + 1]};
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 2) {
        const bf16* place = &tile[kPageTokens + 8 * n + lane % 16][8 * i + lane / 16 * 8];
        const uint4 v = load_matrices<true>(place);
        mma(sums[i], weights, v.x, v.y);
        mma(sums[i + 1], weights, v.z, v.w);
      }
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float total = lane_sum<4>(row_sum[h]), factor = total == 0 ? 0 : 1 / total;
    if (!live[h]) continue;
    const int token = request * rows + row[h];
    if (t == 0) *a.lse.at(token, head[h], split) = row_max[h] + log2f(total);
    float2* out = reinterpret_cast<float2*>(a.sums.at(token, head[h], split, 2 * t));
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float4 s = sums[i];
      out[4 * i] = h ? float2{s.z * factor, s.w * factor} : float2{s.x * factor, s.y * factor};
    }
  }
}

void draft_attend(TensorView queries, TensorView pages, int page_stride, TensorView page_table,
                  TensorView starts, int behind, int ahead, TensorView sums, TensorView lse,
                  bool pdl) {
  const int tokens = sums.size(0), heads = sums.size(1), splits = sums.size(2);
  const DraftPaging paging(pages, page_stride, page_table, starts, tokens);
  const int dim = paging.dim(), kv_heads = paging.kv_heads();
  REQUIRE(dim == 64 || dim == 128) << "a head of " << dim << " is not supported";
  REQUIRE(paging.layers() == 1 && heads % kv_heads == 0) << "the cache does not fit the queries";
  REQUIRE(paging.pages.stride[4] == dim && paging.pages.stride[3] == kPageTokens * dim)
      << "a head's page must be dense";
  const Arguments a{view<bf16>(queries, "queries", {tokens, heads, dim}),
                    paging,
                    view<float>(sums, "sums", {tokens, heads, splits, dim}),
                    view<float>(lse, "lse", {tokens, heads, splits}, 4),
                    behind,
                    ahead,
                    float(M_LOG2E / std::sqrt(dim))};
  const dim3 blocks(splits, starts.size(0) * kv_heads,
                    ceil_div(paging.rows_each * heads / kv_heads, kQueries));
  auto kernel = dim == 64 ? draft_attend_kernel<64> : draft_attend_kernel<128>;
  launch(kernel, {blocks, kThreads}, sums.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(draft_attend, draft_attend);
