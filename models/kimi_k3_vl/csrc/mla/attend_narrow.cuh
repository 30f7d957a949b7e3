// Absorbed attention for 8 or 16 query rows, on mma.sync. The rows are the 8 columns of each mma,
// and the cache is its other operand both times: a warp scores 16 of a page's tokens, then sums a
// share of its latent columns. With two tiles of rows there are twice as many warps, each over half
// the columns, so that a page is still read from shared memory only once for each product.
// Between the two, 16 threads take each row's softmax.
#pragma once

#include <cuda_fp16.h>

#include "mma.cuh"
#include "softmax.cuh"
#include "splitting.cuh"

namespace narrow {

// A page is copied as 8 runs of 8 rows, each 16 bytes further along the banks. The 8 rows of an
// ldmatrix are one from each run, so row j of the mma is token 8 (j % 8) + j / 8.
constexpr int kRun = 8;

template <class Element, int kTiles>
struct Shared {
  static constexpr int kStages = 4 / sizeof(Element);
  using Page = Element[kPageTokens / kRun][kRun * kCacheRow + 16 / sizeof(Element)];

  Page pages[kStages];
  bf16 query[8 * kTiles][kCacheRow + 8];
  bf16 weights[8 * kTiles][kPageTokens + 8];
  float scores[kTiles][8 * kTiles][kPageTokens + 4];  // Each share of the columns has its own.
  float factors[8 * kTiles], inverse_sums[8 * kTiles];
  MBarrier filled[kStages];
};

struct Fragments {
  uint4 first, second;
};

// This loads the operands of both products, for each type of cache. `keys` are 16 tokens by 32
// columns, and `values` the transpose, from this lane's row on.
template <class Element>
struct Operands {
  // Row g of the values is column g * kUpperColumn, and row g + 8 is kLowerColumn further on.
  static constexpr int kUpperColumn = 1, kLowerColumn = 8;

  __device__ static uint32_t pack(float low, float high) { return pack_bf16(low, high); }

  __device__ static uint4 convert(uint4 query) { return query; }

  __device__ static uint4 query(const bf16 (*rows)[kCacheRow + 8], int column) {
    return load_matrices(&rows[threadIdx.x % 8][column + threadIdx.x % 32 / 8 * 8]);
  }

  __device__ static Fragments keys(const bf16* row) {
    row += threadIdx.x % 32 / 16 * 8;
    return {load_matrices(row), load_matrices(row + 16)};
  }

  __device__ static Fragments values(const bf16* row) {
    row += threadIdx.x & 8;
    return {load_matrices<true>(row), load_matrices<true>(row + 16)};
  }

  __device__ static void multiply(float4& c, uint4 a, uint32_t b0, uint32_t b1) {
    mma(c, a, b0, b1);
  }
};

// FP8 is multiplied as fp16, to which a pair converts in one instruction. An ldmatrix gives a lane
// four neighbouring columns of a key, so the query's columns are taken in that order too.
template <>
struct Operands<e4m3> {
  static constexpr int kUpperColumn = 2, kLowerColumn = 1;

  __device__ static uint32_t pack(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  __device__ static uint4 convert(Float8 v) {
    return {pack(v.x[0], v.x[1]), pack(v.x[2], v.x[3]), pack(v.x[4], v.x[5]), pack(v.x[6], v.x[7])};
  }

  __device__ static uint4 query(const bf16 (*rows)[kCacheRow + 8], int column) {
    const auto* place = reinterpret_cast<const uint2*>(&rows[threadIdx.x % 32 / 4][column]);
    const uint2 first = place[threadIdx.x % 4], second = place[4 + threadIdx.x % 4];
    return {first.x, first.y, second.x, second.y};
  }

  __device__ static Fragments keys(const e4m3* row) {
    const uint4 v = load_matrices(reinterpret_cast<const bf16*>(row + (threadIdx.x & 16)));
    const uint2 x = widen(v.x), y = widen(v.y), z = widen(v.z), w = widen(v.w);
    return {{x.x, y.x, x.y, y.y}, {z.x, w.x, z.y, w.y}};
  }

  // The transposed load gives a lane two columns of two tokens, which it regroups by column.
  __device__ static Fragments values(const e4m3* row) {
    const uint4 v = load_matrices<true>(reinterpret_cast<const bf16*>(row) + (threadIdx.x & 8));
    auto by_column = [](uint32_t word) { return widen(__byte_perm(word, 0, 0x3120)); };
    const uint2 x = by_column(v.x), y = by_column(v.y), z = by_column(v.z), w = by_column(v.w);
    return {{x.x, x.y, z.x, z.y}, {y.x, y.y, w.x, w.y}};
  }

  __device__ static void multiply(float4& c, uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }

 private:
  __device__ static uint2 widen(uint32_t word) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(word));
    return pairs;
  }
};

// `factors` has one for each of the mma's columns.
template <int kCount>
__device__ inline void scale_columns(float4 (&c)[kCount], const float* factors) {
  const float2 f = reinterpret_cast<const float2*>(factors)[threadIdx.x % 4];
#pragma unroll
  for (int i = 0; i < kCount; ++i) c[i] = {c[i].x * f.x, c[i].y * f.y, c[i].z * f.x, c[i].w * f.y};
}

// Two lanes of each of the first four warps copy a run each.
template <class Element, int kTiles>
struct Loader {
  static constexpr int kStages = Shared<Element, kTiles>::kStages;
  static constexpr int kRowBytes = kCacheRow * sizeof(Element);

  const AttendArguments& a;
  const Split& split;
  Shared<Element, kTiles>& shared;
  const int thread = threadIdx.x, run = thread / 32 * 2 + thread % 32;

  __device__ int rows_left(int page) const { return split.remaining() - page * kPageTokens; }

  __device__ const uint8_t* source_of(int page) const {
    if (thread % 32 >= 2 || thread >= 128 || page >= split.pages || run * kRun >= rows_left(page)) {
      return nullptr;
    }
    return a.paging.row(split.request, (split.first_page + page) * kPageTokens + run * kRun);
  }

  // Rows past the end may hold NaN, so they are zeroed instead of copied.
  __device__ void prepare(int page) const {
    const int rows = min(kPageTokens, rows_left(page));
    if (thread == 0) shared.filled[page % kStages].expect(rows * kRowBytes);
    for (int row = rows; row < kPageTokens && thread < kRowBytes / 16; ++row) {
      Element* place = &shared.pages[page % kStages][row / kRun][row % kRun * kCacheRow];
      reinterpret_cast<uint4*>(place)[thread] = {};
    }
  }

  __device__ void copy(int page, const uint8_t* source) const {
    const int bytes = min(kRun, rows_left(page) - run * kRun) * kRowBytes;
    shared.filled[page % kStages].bulk_load(shared.pages[page % kStages][run], source, bytes);
  }

  // Fills every stage and waits for the predecessor. Only this step's rows are copied after that.
  __device__ void start() const {
    auto is_new = [&](int page) { return rows_left(page) - split.tokens < (run + 1) * kRun; };
    const uint8_t* sources[kStages];
#pragma unroll
    for (int page = 0; page < kStages; ++page) sources[page] = source_of(page);
#pragma unroll
    for (int page = 0; page < kStages; ++page) {
      if (page < split.pages) prepare(page);
      if (!sources[page]) continue;
      if (!is_new(page)) {
        copy(page, sources[page]);
      } else {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(sources[page]),
                     "n"(kRun * kRowBytes));
      }
    }
    pdl_wait();
#pragma unroll
    for (int page = 0; page < kStages; ++page) {
      if (sources[page] && is_new(page)) copy(page, sources[page]);
    }
  }
};

template <class Element, int kTiles>
__global__ void __maxnreg__(168 + 32 * kTiles)
    mla_attend_kernel(const __grid_constant__ AttendArguments a) {
  using Load = Operands<Element>;
  constexpr int kStages = Shared<Element, kTiles>::kStages;
  // A step covers 32 columns.
  constexpr int kKeySteps = kCacheRow / 32 / kTiles, kValueSteps = 4 / kTiles;
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Shared<Element, kTiles>*>(bytes);
  pdl_launch_dependents();
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const int g = lane / 4, t = lane % 4, quarter = warp % 4, share = kTiles > 1 ? warp / 4 : 0;
  const Split split = a.splitting.of_block(blockIdx.x);
  if (split.pages <= 0) return end_idle_block();
  init_barriers(shared.filled);

  // The divisions are done before the wait for the predecessor, off the critical path.
  const int own_row = thread / 16;
  const QueryRow source(a, split, own_row, thread % 16 * 8);
  int visible = split.visible(own_row) - thread % 2 * 4 * kRun - thread % 16 / 2;
  asm volatile("" : "+r"(visible));
  const Loader<Element, kTiles> loader{a, split, shared};
  loader.start();

  uint4 staged[5], query[kTiles][kKeySteps];
#pragma unroll
  for (int i = 0; i < 4; ++i) staged[i] = load16(source.absorbed + 128 * i);
  if (thread % 16 < 8) staged[4] = load16(source.q_pe);
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const int column = 8 * (thread % 16) + 128 * i;
    if (column < kCacheRow) store16(&shared.query[own_row][column], Load::convert(staged[i]));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTiles * kKeySteps; ++i) {
    const int tile = i / kKeySteps, step = i % kKeySteps;
    query[tile][step] = Load::query(&shared.query[8 * tile], 32 * (share * kKeySteps + step));
  }

  float4 sums[kTiles][2 * kValueSteps] = {};
  float row_max = kLowestScore, row_sum = 0;
  for (int page = 0; page < split.pages; ++page) {
    const uint8_t* upcoming = loader.source_of(page + kStages);
    const Element* run = shared.pages[page % kStages][lane % 8];
    shared.filled[page % kStages].wait(page / kStages);

    float4 chains[kTiles][4 / kTiles] = {};  // Independent sums hide the mma's latency.
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      const Fragments keys =
          Load::keys(run + (2 * quarter + lane / 8 % 2) * kCacheRow + 32 * (share * kKeySteps + i));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 q = query[tile][i];
        Load::multiply(chains[tile][2 * i % (4 / kTiles)], keys.first, q.x, q.y);
        Load::multiply(chains[tile][2 * i % (4 / kTiles) + 1], keys.second, q.z, q.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int tile = i / 4, column = i % 2, lower = i / 2 % 2;
      float score = 0;
      for (const float4& c : chains[tile])
        score += lower ? (column ? c.w : c.z) : column ? c.y : c.x;
      shared.scores[share][8 * tile + 2 * t + column][16 * quarter + g + 8 * lower] = score;
    }
    __syncthreads();

    float scores[4] = {}, top = row_max;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const float4 part = reinterpret_cast<float4*>(shared.scores[i][own_row])[thread % 16];
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = page * kPageTokens + kRun * i < visible ? scores[i] * a.scale : -INFINITY;
      top = fmaxf(top, scores[i]);
    }
    top = lane_max<16>(top);
    const float factor = fast_exp2(row_max - top);
    row_max = top, row_sum *= factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) row_sum += scores[i] = fast_exp2(scores[i] - top);
    reinterpret_cast<uint2*>(shared.weights[own_row])[thread % 16] = {
        Load::pack(scores[0], scores[1]), Load::pack(scores[2], scores[3])};
    if (thread % 16 == 0) shared.factors[own_row] = factor;
    __syncthreads();

    uint4 weights[kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bf16* row = &shared.weights[8 * tile + lane % 8][lane / 8 * 8];
      weights[tile][0] = load_matrices(row), weights[tile][1] = load_matrices(row + 32);
      scale_columns(sums[tile], &shared.factors[8 * tile]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kValueSteps; ++i) {
      const int k = i / kValueSteps, step = i % kValueSteps;
      const Fragments values =
          Load::values(run + (2 * k + lane / 16) * kCacheRow + 32 * (warp * kValueSteps + step));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 w = weights[tile][k / 2];
        const uint32_t early = k % 2 ? w.z : w.x, late = k % 2 ? w.w : w.y;
        Load::multiply(sums[tile][2 * step], values.first, early, late);
        Load::multiply(sums[tile][2 * step + 1], values.second, early, late);
      }
    }
    if (page + kStages >= split.pages) continue;
    fence_refill();
    __syncthreads();
    loader.prepare(page + kStages);
    if (upcoming) loader.copy(page + kStages, upcoming);
  }

  row_sum = lane_sum<16>(row_sum);
  if (thread % 16 == 0) {
    shared.inverse_sums[own_row] = inverse_or_zero(row_sum);
    *a.lse.at(blockIdx.x, own_row) = row_max + __log2f(row_sum);
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    scale_columns(sums[tile], &shared.inverse_sums[8 * tile]);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = 8 * tile + 2 * t + j;
      if (row >= split.rows) break;
      float* out = a.sums.at(blockIdx.x, row, 32 * kValueSteps * warp + Load::kUpperColumn * g);
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        out[16 * i] = j ? sums[tile][i].y : sums[tile][i].x;
        out[16 * i + Load::kLowerColumn] = j ? sums[tile][i].w : sums[tile][i].z;
      }
    }
  }
}

template <class Element, int kTiles>
void attend(const AttendArguments& a, DLDevice device, bool pdl) {
  REQUIRE(a.paging.shard.page_rows() >= kRun) << "a narrow tile copies runs of " << kRun << " rows";
  const Grid grid{dim3(a.splitting.blocks), 128 * kTiles, 1, sizeof(Shared<Element, kTiles>)};
  launch(mla_attend_kernel<Element, kTiles>, grid, device, pdl, a);
}

}  // namespace narrow
