// Merging the splits of absorbed attention by their log-sum-exp.
#pragma once

#include "softmax.cuh"
#include "splitting.cuh"

// Between ranks, a row is its latent and then a vector whose first three values sum to its lse.
constexpr int kSentRow = kLatent + 8;

struct SplitResults {
  const float *sums, *lse;

  SplitResults(TensorView all_sums, TensorView all_lse) {
    REQUIRE(all_sums.IsContiguous() && all_lse.IsContiguous()) << "sums and lse must be contiguous";
    const auto rows = view<float>(all_sums, "sums", {-1, -1, kLatent});
    sums = rows.data, lse = view<float>(all_lse, "lse", {rows.size[0], rows.size[1]}, 4).data;
  }
};

// This is a weighted sum of some of a row's splits, over `kVectors` times 4 columns that are 128
// apart.
template <int kVectors>
struct Merge {
  float4 sums[kVectors] = {};
  float max = kLowestScore, weight = 0;

  // It takes every `step`-th split from `first` on, with `kBatch` of them in flight.
  template <int kBatch>
  __device__ void add(const SplitResults& a, Partials partials, int first, int step, int column) {
    for (; first < partials.count; first += step * kBatch) {
      float lse[kBatch];
      float4 parts[kBatch][kVectors];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool exists = first + i * step < partials.count;
        const int64_t row = partials.first + (first + i * step) * partials.stride;
        lse[i] = exists ? a.lse[row] : -INFINITY;
#pragma unroll
        for (int j = 0; j < kVectors; ++j) {
          const float* place = a.sums + row * kLatent + column + 128 * j;
          parts[i][j] = exists ? as_floats(load16(place)) : float4{};
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add(lse[i], 1, parts[i]);
    }
  }

  __device__ void add(float other_max, float other_weight, const float4* other) {
    const float top = fmaxf(max, other_max);
    const float old = fast_exp2(max - top), fresh = fast_exp2(other_max - top);
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const float4 s = sums[j], p = other[j];
      sums[j] = {s.x * old + p.x * fresh, s.y * old + p.y * fresh, s.z * old + p.z * fresh,
                 s.w * old + p.w * fresh};
    }
    weight = weight * old + other_weight * fresh;
    max = top;
  }
};

// A block merges a power of two of rows, up to 16, which share its warps.
struct BlockMerge {
  static constexpr int kWarps = 16, kThreads = 32 * kWarps;

  float4 sums[kWarps][kLatent / 4];
  float max[kWarps], weights[kWarps];

  // Returns the fewest rows a block with which `groups` times `rows` take one wave, if any do.
  static int rows_a_block(int rows, int groups, int multiprocessors) {
    int each = 1;
    while (each < kWarps && ceil_div(rows, each) * groups > multiprocessors) each *= 2;
    return each;
  }

  // `partials` are those of this warp's row. 128 threads call `finish` for each of `rows`, with the
  // row, four of its columns as bf16, and its lse. A row without keys has zeros and minus infinity.
  template <class Finish>
  __device__ void run(const SplitResults& results, Partials partials, int rows, int warps_each,
                      Finish finish) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Merge<4> own;
    own.add<3>(results, partials, warp % warps_each, warps_each, 4 * lane);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[warp][32 * j + lane] = own.sums[j];
    if (lane == 0) max[warp] = own.max, weights[warp] = own.weight;
    __syncthreads();

    for (int row = warp / 4; row < rows; row += 4) {
      Merge<1> all;
#pragma unroll 4
      for (int i = row * warps_each; i < (row + 1) * warps_each; ++i) {
        all.add(max[i], weights[i], &sums[i][threadIdx.x % 128]);
      }
      const float4 s = all.sums[0];
      const float f = inverse_or_zero(all.weight);
      finish(row, uint2{pack_bf16(s.x * f, s.y * f), pack_bf16(s.z * f, s.w * f)},
             all.max + __log2f(all.weight));
    }
  }
};
