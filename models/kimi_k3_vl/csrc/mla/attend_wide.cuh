// Absorbed attention for 64 query rows, on three specialised warpgroups.
//
// The first keeps most of the queries in registers, which leaves shared memory to three pages. It
// scores a page, and writes the softmax's weights over the page's shared keys, which are no longer
// needed. The other two each sum half of the latent columns, and then refill the stage.
//
// An FP8 page lands in a buffer of its own, from which those two dequantize it into a stage.
#pragma once

#include "fp8.cuh"
#include "softmax.cuh"
#include "splitting.cuh"
#include "warpgroup.cuh"

namespace wide {

constexpr int kRows = 64, kSummers = 2 * kWarpgroup, kThreads = kWarpgroup + kSummers;
constexpr int kSlabs = kCacheRow / kSlabColumns;
constexpr int kLoader = 2 * kWarpgroup;  // This thread copies a page's first part.
// Of the 36 products over a query's columns, this many have their operand in registers.
constexpr int kSteps = kCacheRow / 16, kHeld = 31;
enum Barrier { kScorers = 1, kSummed, kQueriesRead, kFinished };

struct Arguments {
  CUtensorMap slabs;  // Only a bf16 pool is read through this.
  AttendArguments attention;
};

template <class Element>
struct Shared {
  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr int kStages = kFp8 ? 2 : 3;

  uint8_t stages[3][kSlabs][kBoxBytes];  // The third holds two raw pages of an FP8 cache.
  union {
    Strip queries[kSteps - kHeld];
    float inverse_sums[kRows];  // These are written after the last page.
  };
  float factors[kStages][kRows];
  // These complete when a page has arrived, when an FP8 page is in its stage, and when the scorers
  // have written its weights. racecheck cannot follow named barriers that are chosen by stage here.
  MBarrier landed[kStages], dequantized[kStages], weighted[kStages];

  __device__ e4m3* raw(int page) { return stages[2][0] + page % 2 * kPageTokens * kCacheRow; }
};

// A page is made of one page of the pool for each rank that shares the cache. Those parts are dealt
// to the summers' warps first, since a warp starts its lanes' copies one after another.
__device__ inline int own_part() { return threadIdx.x / 32 % 8 + threadIdx.x % 32 * 8; }

// Returns the pool's index of the first row of this thread's part, or -1 if it copies nothing.
// Parts past the request's end repeat the first, so that every page has as many bytes.
__device__ inline int locate(const AttendArguments& a, const Split& split, int page) {
  if (threadIdx.x < kWarpgroup || own_part() >= split.shard.ranks() || page >= split.pages)
    return -1;
  const int row = own_part() * split.shard.page_rows();
  const bool exists = page * kPageTokens + row < split.remaining();
  return a.paging.index(split.request, (split.first_page + page) * kPageTokens + exists * row);
}

template <class Element>
__device__ inline void copy_page(const Arguments& a, Shared<Element>& shared, int page, int index) {
  if (index < 0) return;
  const Paging& paging = a.attention.paging;
  const int stage = page % shared.kStages, rows = paging.shard.page_rows(), row = own_part() * rows;
  MBarrier& landed = shared.landed[stage];
  fence_refill();
  if (threadIdx.x == kLoader) landed.expect(kPageTokens * kCacheRow * sizeof(Element));
  if (shared.kFp8) {
    return landed.bulk_load(shared.raw(page) + row * kCacheRow, paging.row(index),
                            rows * kCacheRow);
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    load_slab(shared.stages[stage][slab] + row * kSlabRowBytes, a.slabs, index, slab, landed);
  }
}

__device__ inline void dequantize_page(Shared<e4m3>& shared, int page) {
  const int thread = threadIdx.x - kWarpgroup, row = thread / 8, vector = thread % 8;
  const e4m3* source = shared.raw(page) + row * kCacheRow + 8 * vector;
  uint8_t* place = shared.stages[page % 2][0] + swizzled(row, vector);
  shared.landed[page % 2].wait(page / 2);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const uint4 upper = load8(source + slab * kSlabColumns);
    const uint4 lower = load8(source + slab * kSlabColumns + 32 * kCacheRow);
    store16(place + slab * kBoxBytes, upper);
    store16(place + slab * kBoxBytes + 32 * kSlabRowBytes, lower);
  }
  fence_refill();
  shared.dequantized[page % 2].arrive();
  barrier_sync(kSummed, kSummers);
}

__device__ inline bool has_completed(MBarrier& barrier, int phase) {
  int done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
      "p; }"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(phase & 1)
      : "memory");
  return __all_sync(kWholeWarp, done);
}

template <class Element, bool kWgmma>
__device__ inline void score(const AttendArguments& a, const Split& split,
                             Shared<Element>& shared) {
  using Mma = Products<kWgmma>;
  constexpr int kStages = Shared<Element>::kStages;
  const int t = threadIdx.x % 4, row = upper_row();
  const auto staged = Slabs<kBoxBytes>::at(shared.stages[kStages - 1]);
  uint4 queries[kHeld];
#pragma unroll
  for (int k = kHeld; k < kSteps; ++k) shared.queries[k - kHeld].store(staged.step(k).fragment());
#pragma unroll
  for (int k = 0; k < kHeld; ++k) queries[k] = staged.step(k).fragment();
  pin_all(queries);
  fence_refill();
  barrier_sync(kQueriesRead, kThreads);

  OnlineSoftmax softmax;
  int2 visible{split.visible(row), split.visible(row + 8)};
  int withheld = -1;  // This is the stage of weights that are written but not yet announced.
  for (int page = 0, left = split.remaining(); page < split.pages; ++page, left -= kPageTokens) {
    const int stage = page % kStages;
    const auto keys = Slabs<kBoxBytes>::at(shared.stages[stage]);
    float4 scores[kPageTokens / 8];
    (shared.kFp8 ? shared.dequantized : shared.landed)[stage].wait(page / kStages);
    Mma::begin();
#pragma unroll
    for (int k = 0; k < kHeld; ++k) Mma::multiply(scores, queries[k], keys.step(k), k > 0);
#pragma unroll
    for (int k = kHeld; k < kSteps; ++k) {
      Mma::multiply_shared(scores, shared.queries[k - kHeld], keys.step(k));
    }
    Mma::commit();
    if (withheld >= 0) shared.weighted[withheld].arrive();
    Mma::wait();
    pin_all(scores);
    if (left - split.tokens < kPageTokens) mask_rows(scores, visible);
    visible.x -= kPageTokens, visible.y -= kPageTokens;
    const float2 factors = softmax.update(scores, a.scale);

    barrier_sync(kScorers, kWarpgroup);  // Every warp has now read the shared keys.
    uint8_t* weights = shared.stages[stage][kSlabs - 1] + 4 * t;
#pragma unroll
    for (int i = 0; i < kPageTokens / 8; ++i) {
      uint32_t* place = reinterpret_cast<uint32_t*>(weights + swizzled(row, i));
      place[0] = pack_bf16(scores[i].x, scores[i].y);
      place[8 * kSlabRowBytes / 4] = pack_bf16(scores[i].z, scores[i].w);
    }
    if (t < 2) shared.factors[stage][row + 8 * t] = t ? factors.y : factors.x;
    // Rows past the end may hold NaN, which a weight of zero would not hide.
#pragma unroll 1
    for (int past = left + threadIdx.x / 64; past < kPageTokens; past += 2) {
      store16(shared.stages[stage][threadIdx.x / 8 % 8] + swizzled(past, threadIdx.x % 8), {});
    }
    fence_refill();
    // If the next page is here already, its scores go first, so that the sums of this page keep
    // the tensor cores busy during the next softmax.
    const int next = page + 1;
    const bool withhold = !shared.kFp8 && next < split.pages &&
                          has_completed(shared.landed[next % kStages], next / kStages);
    withheld = withhold ? stage : -1;
    if (!withhold) shared.weighted[stage].arrive();
  }

  const float2 totals = softmax.row_sums();
  if (t < 2) {
    const float total = t ? totals.y : totals.x;
    shared.inverse_sums[row + 8 * t] = inverse_or_zero(total);
    *a.lse.at(blockIdx.x, row + 8 * t) = (t ? softmax.max.y : softmax.max.x) + __log2f(total);
  }
  barrier_sync(kFinished, kThreads);
}

// A warp's 16 rows pass through the stages, so that each leaves in one bulk copy.
template <class Element>
__device__ inline void store_sums(const AttendArguments& a, const Split& split,
                                  Shared<Element>& shared, float4 (&sums)[2][16], int half) {
  constexpr int kColumns = kLatent / 2;
  auto* rows = reinterpret_cast<float (*)[kColumns + 8]>(shared.stages) + half * kRows;
  const int lane = threadIdx.x % 32, row = upper_row(), first = row - lane / 4;
  if (first >= split.rows) return;
  const float upper = shared.inverse_sums[row], lower = shared.inverse_sums[row + 8];
#pragma unroll
  for (int i = 0; i < kColumns / 8; ++i) {
    const float4 s = sums[i / 16][i % 16];
    reinterpret_cast<float2*>(rows[row])[4 * i + lane % 4] = {s.x * upper, s.y * upper};
    reinterpret_cast<float2*>(rows[row + 8])[4 * i + lane % 4] = {s.z * lower, s.w * lower};
  }
  fence_refill();
  __syncwarp();
  if (lane >= 16 || first + lane >= split.rows) return;
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(
          a.sums.at(blockIdx.x, first + lane, half * kColumns)),
      "r"(shared_address(rows[first + lane])), "n"(kColumns * sizeof(float))
      : "memory");
}

template <class Element, bool kWgmma>
__device__ inline void sum(const Arguments& arguments, const Split& split, Shared<Element>& shared,
                           int half, int third_page) {
  using Mma = Products<kWgmma>;
  constexpr int kStages = Shared<Element>::kStages;
  const AttendArguments& a = arguments.attention;
  const int row = upper_row();
  // Once a page has its stage, this starts the copy that was waiting for the memory so freed.
  auto fill = [&](int page, int index) {
    if constexpr (Shared<Element>::kFp8) {
      if (page < split.pages) dequantize_page(shared, page);
      copy_page(arguments, shared, page + 2, index);
    } else {
      copy_page(arguments, shared, page, index);
    }
  };
  constexpr int kAhead = Shared<Element>::kFp8 ? 4 : 3;
  if (shared.kFp8) fill(0, third_page);
  barrier_sync(kQueriesRead, kThreads);
  fill(kStages - 1, shared.kFp8 ? locate(a, split, 3) : third_page);

  float4 sums[2][16] = {};
  for (int page = 0; page < split.pages; ++page) {
    const int stage = page % kStages, upcoming = locate(a, split, page + kAhead);
    shared.weighted[stage].wait(page / kStages);
    const float2 factors{shared.factors[stage][row], shared.factors[stage][row + 8]};
    if (__any_sync(kWholeWarp, factors.x != 1 || factors.y != 1)) {
      scale_rows(sums[0], factors), scale_rows(sums[1], factors);
    }
    const auto weights = Slabs<kBoxBytes>::at(shared.stages[stage][kSlabs - 1]);
    pin_all(sums[0]), pin_all(sums[1]);
    Mma::begin();
#pragma unroll
    for (int i = 0; i < 2 * kPageTokens / 16; ++i) {
      const auto values = Slabs<kBoxBytes, true>::at(shared.stages[stage][4 * half + i % 2 * 2]);
      Mma::multiply_shared(sums[i % 2], weights.step(i / 2), values.step(i / 2));
    }
    Mma::commit();
    Mma::wait();
    pin_all(sums[0]), pin_all(sums[1]);
    barrier_sync(kSummed, kSummers);
    fill(page + kStages, upcoming);
  }

  barrier_sync(kFinished, kThreads);
  store_sums(a, split, shared, sums, half);
}

template <class Element, bool kPortable>
__global__ void __launch_bounds__(kThreads, 1)
    mla_attend_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<Shared<Element>*>(bytes);
  const AttendArguments& a = arguments.attention;
  pdl_launch_dependents();
  const Split split = a.splitting.of_block(blockIdx.x);
  if (split.pages <= 0) return end_idle_block();

  // Pages without this step's rows are copied before the predecessor ends.
  const int indices[] = {locate(a, split, 0), locate(a, split, 1), locate(a, split, 2)};
  const int old_pages = (split.remaining() - split.tokens) / kPageTokens;
  if (threadIdx.x == kLoader) {
    for (int i = 0; i < shared.kStages; ++i) {
      shared.landed[i].init();
      shared.dequantized[i].init(kSummers);
      shared.weighted[i].init(kWarpgroup);
    }
  }
  __syncthreads();
  for (int page = 0; page < 2; ++page) {
    if (page < old_pages) copy_page(arguments, shared, page, indices[page]);
  }
  // The queries pass through the last stage. Eight threads take a row, and then another.
  const int row = threadIdx.x % kSummers / 8, vector = threadIdx.x % 8;
  const QueryRow sources[] = {{a, split, row, 8 * vector}, {a, split, row + 32, 8 * vector}};
  pdl_wait();
  for (int page = 0; page < 2; ++page) {
    if (page >= old_pages) copy_page(arguments, shared, page, indices[page]);
  }
  if (threadIdx.x < kSummers) {
    uint4 staged[2 * kSlabs];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const QueryRow& source = sources[i % 2];
      staged[i] = load16(i / 2 < kSlabs - 1 ? source.absorbed + i / 2 * kSlabColumns : source.q_pe);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      uint8_t* slab = shared.stages[shared.kStages - 1][i / 2];
      store16(slab + swizzled(row + i % 2 * 32, vector), staged[i]);
    }
  }
  __syncthreads();

  constexpr bool kWgmma = kHasWgmma && !kPortable;
  if (const int group = uniform(threadIdx.x / kWarpgroup); group == 0) {
    grow_registers<184>();
    score<Element, kWgmma>(a, split, shared);
  } else {
    shrink_registers<160>();
    sum<Element, kWgmma>(arguments, split, shared, group - 1, indices[2]);
  }
}

template <class Element>
void attend(const AttendArguments& a, bool portable, DLDevice device, bool pdl) {
  const Grid grid{dim3(a.splitting.blocks), kThreads, 1, sizeof(Shared<Element>)};
  const auto kernel =
      portable ? mla_attend_kernel<Element, true> : mla_attend_kernel<Element, false>;
  launch(kernel, grid, device, pdl, Arguments{make_slab_map(a.paging), a});
}

}  // namespace wide
