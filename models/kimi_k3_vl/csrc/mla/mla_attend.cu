// Flash decoding over a run of pages, for up to 8 heads. Heads are the 8 columns of each mma, and
// the cache is its other operand both times: a warp scores 16 of a page's tokens, then sums 128 of
// its latent columns. `mla_output` merges the runs.
#include "mma.cuh"
#include "paging.cuh"

constexpr int kThreads = 128, kHeads = 8, kStages = 2;
// A page is copied as 8 runs of 8 rows, each 16 bytes further along the banks. The 8 rows of an
// ldmatrix are one from each run, so row j of the mma is token 8 (j % 8) + j / 8.
constexpr int kRun = 8, kRunPitch = kRun * kCacheRow + 8, kPitch = kCacheRow + 8;

struct Arguments {
  Paging paging;
  View<bf16, 3> absorbed, q_pe;
  View<float, 4> sums;  // [requests, heads, splits, 512], each a softmax of its own
  View<float, 3> lse;   // base 2
  float scale;          // includes log2(e)
};

struct Shared {
  bf16 pages[kStages][kPageTokens / kRun][kRunPitch], query[kHeads][kPitch];
  float scores[kHeads][kPageTokens + 8];
  MBarrier barriers[kStages];
};

// A value that lane row g holds for head g -> those of the two heads in this lane's mma columns.
__device__ float2 for_columns(float x) {
  const int lane = threadIdx.x % 4 * 8;
  return {__shfl_sync(kWholeWarp, x, lane), __shfl_sync(kWholeWarp, x, lane + 4)};
}

__global__ void __launch_bounds__(kThreads) mla_attend_kernel(const Arguments a) {
  extern __shared__ uint4 storage[];
  Shared& shared = *reinterpret_cast<Shared*>(storage);
  pdl_launch_dependents();
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32, g = lane / 4,
            t = lane % 4;
  const int split = blockIdx.x, request = blockIdx.y, first_head = blockIdx.z * kHeads;
  const int heads = min(kHeads, a.absorbed.size[1] - first_head),
            length = a.paging.lengths.of(request);
  const Splitting splitting(length, gridDim.x);
  const int first_page = split * splitting.pages_each;
  const int pages = min(splitting.pages_each, splitting.pages - first_page);
  if (pages <= 0) return;
  init_barriers(shared.barriers);

  // A lane of each warp copies a run. Rows past the end may hold NaN, so they are zeroed instead.
  const int run = 2 * warp + lane;
  auto rows_left = [&](int page) { return length - (first_page + page) * kPageTokens; };
  auto source_of = [&](int page) -> const bf16* {
    const bool wanted = lane < 2 && page < pages && run * kRun < rows_left(page);
    return wanted ? a.paging.row(request, (first_page + page) * kPageTokens + run * kRun) : nullptr;
  };
  auto copy = [&](int page, const bf16* source) {
    const int bytes = min(kRun, rows_left(page) - run * kRun) * 2 * kCacheRow;
    shared.barriers[page % kStages].bulk_load(shared.pages[page % kStages][run], source, bytes);
  };
  auto prepare = [&](int page) {
    const int rows = min(kPageTokens, rows_left(page));
    if (thread == 0) shared.barriers[page % kStages].expect(rows * 2 * kCacheRow);
    for (int row = rows; row < kPageTokens && thread < kCacheRow / 8; ++row) {
      store16(&shared.pages[page % kStages][row / kRun][row % kRun * kCacheRow + 8 * thread], {});
    }
  };
  auto holds_newest = [&](int page) {
    return rows_left(page) - a.paging.lengths.rows_each < (run + 1) * kRun;
  };
  const bf16* sources[kStages] = {source_of(0), source_of(1)};
#pragma unroll
  for (int page = 0; page < kStages; ++page) {
    if (page < pages) prepare(page);
    if (!sources[page]) continue;
    if (!holds_newest(page)) {
      copy(page, sources[page]);
    } else {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(sources[page]),
                   "n"(kRun * 2 * kCacheRow));
    }
  }
  pdl_wait();
#pragma unroll
  for (int page = 0; page < kStages; ++page) {  // This step wrote the newest rows.
    if (sources[page] && holds_newest(page)) copy(page, sources[page]);
  }

  uint4 query[kCacheRow / 32];
  const int head = thread / 16;
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const int column = 8 * (thread % 16) + 128 * i;
    const bf16* source = i < 4 ? a.absorbed.at(request, first_head + head, column)
                               : a.q_pe.at(request, first_head + head, column - kLatent);
    query[i] = head < heads && column < kCacheRow ? load16(source) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const int column = 8 * (thread % 16) + 128 * i;
    if (column < kCacheRow) store16(&shared.query[head][column], query[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCacheRow / 32; ++i)
    query[i] = load_matrices(&shared.query[lane % 8][32 * i + lane / 8 * 8]);

  float4 sums[8] = {};
  float row_max = -INFINITY, row_sum = 0;
  for (int page = 0; page < pages; ++page) {
    const bf16* upcoming = source_of(page + kStages);
    const auto& rows = shared.pages[page % kStages];
    shared.barriers[page % kStages].wait(page / kStages);

    float4 chains[4] = {};
#pragma unroll
    for (int i = 0; i < kCacheRow / 32; ++i) {
      const bf16* row =
          &rows[lane % 8][(2 * warp + lane / 8 % 2) * kCacheRow + 32 * i + lane / 16 * 8];
      mma(chains[i % 2 * 2], load_matrices(row), query[i].x, query[i].y);
      mma(chains[i % 2 * 2 + 1], load_matrices(row + 16), query[i].z, query[i].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = 0;
      for (const float4& c : chains) score += i == 0 ? c.x : i == 1 ? c.y : i == 2 ? c.z : c.w;
      const bool exists = kRun * g + 2 * warp + i / 2 < rows_left(page);
      shared.scores[2 * t + i % 2][16 * warp + g + i / 2 * 8] =
          exists ? score * a.scale : -INFINITY;
    }
    __syncthreads();

    float2 scores[8];
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i] = *reinterpret_cast<float2*>(&shared.scores[g][8 * i + 2 * t]);
      new_max = fmaxf(new_max, fmaxf(scores[i].x, scores[i].y));
    }
    for (int step : {1, 2}) new_max = fmaxf(new_max, __shfl_xor_sync(kWholeWarp, new_max, step));
    const float rescale = exp2f(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    uint32_t p[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float low = exp2f(scores[i].x - row_max), high = exp2f(scores[i].y - row_max);
      row_sum += low + high;
      p[i] = pack_bf16(low, high);
    }
    const float2 rescales = for_columns(rescale);
#pragma unroll
    for (float4& s : sums)
      s = {s.x * rescales.x, s.y * rescales.y, s.z * rescales.x, s.w * rescales.y};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int step = i / 8, tile = i % 8;
      const bf16* row = &rows[lane % 8][(2 * step + lane / 16) * kCacheRow + 128 * warp +
                                        16 * tile + lane / 8 % 2 * 8];
      mma(sums[tile], load_matrices<true>(row), p[2 * step], p[2 * step + 1]);
    }
    if (page + kStages < pages) fence_refill();
    __syncthreads();
    if (page + kStages < pages) prepare(page + kStages);
    if (upcoming) copy(page + kStages, upcoming);
  }

  row_sum = lane_sum<4>(row_sum);
  if (warp == 0 && t == 0 && g < heads)
    *a.lse.at(request, first_head + g, split) = row_max + log2f(row_sum);
  const float2 factors = for_columns(__fdividef(1, row_sum));
  for (int j = 0; j < 2; ++j) {
    if (2 * t + j >= heads) break;
    float* out = a.sums.at(request, first_head + 2 * t + j, split, 128 * warp + g);
#pragma unroll
    for (int tile = 0; tile < 8; ++tile) {
      out[16 * tile] = j ? sums[tile].y * factors.y : sums[tile].x * factors.x;
      out[16 * tile + 8] = j ? sums[tile].w * factors.y : sums[tile].z * factors.x;
    }
  }
}

void mla_attend(TensorView absorbed, TensorView q_pe, double scale, TensorView pages,
                int page_offset, TensorView page_table, TensorView kv_lens, TensorView sums,
                TensorView lse, bool pdl) {
  const int requests = sums.size(0), heads = sums.size(1), splits = sums.size(2);
  const Arguments a{Paging(pages, page_offset, page_table, kv_lens, requests),
                    view<bf16>(absorbed, "absorbed", {requests, heads, kLatent}),
                    view<bf16>(q_pe, "q_pe", {requests, heads, kCacheRow - kLatent}),
                    view<float>(sums, "sums", {requests, heads, splits, kLatent}),
                    view<float>(lse, "lse", {requests, heads, splits}, 4),
                    float(scale * M_LOG2E)};
  const Grid grid{dim3(splits, requests, ceil_div(heads, kHeads)), kThreads, 1, sizeof(Shared)};
  launch(mla_attend_kernel, grid, sums.device(), pdl, a);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_attend, mla_attend);
