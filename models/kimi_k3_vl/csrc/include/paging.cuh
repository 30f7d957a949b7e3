// The paged MLA cache, in bf16 or FP8, and the requests that own a launch's tokens.
#pragma once

#include <tvm/ffi/container/shape.h>

#include "common.cuh"

using e4m3 = uint8_t;  // An FP8 pool arrives as bytes.
using tvm::ffi::Shape;

constexpr int kPageTokens = 64, kLatent = 512, kCacheRow = 576, kHeadDim = 128, kMaxContexts = 64;

// A rank holds every n-th token of each page, from `rank` on, where n is 2 to the `shift`. Kernels
// number those tokens consecutively, as the rank's local positions.
struct TokenShard {
  int rank = 0, shift = 0;

  TokenShard() = default;

  explicit TokenShard(Shape shard) : rank(shard[0]), shift(__builtin_ctz(shard[1])) {
    REQUIRE(shard[1] == ranks() && ranks() < kPageTokens && rank < ranks())
        << "a page cannot be shared by " << shard[1] << " ranks";
  }

  __host__ __device__ int ranks() const { return 1 << shift; }
  __host__ __device__ int page_rows() const { return kPageTokens >> shift; }
  __device__ bool holds(int position) const { return (position & ranks() - 1) == rank; }

  // Counts this rank's tokens among a request's first `length`.
  __device__ int count(int length) const { return (length - rank + ranks() - 1) >> shift; }
};

// Tokens are packed in request order. Each context request has its own number of new tokens, and
// the generation requests that follow share the rest evenly.
struct Requests {
  View<int, 1> lengths;
  int contexts, each, first_tokens[kMaxContexts + 1] = {};

  Requests() = default;

  Requests(TensorView kv_lens, Shape context_tokens, int tokens)
      : lengths(view<int>(kv_lens, "kv_lens", {-1}, 4)), contexts(context_tokens.size()) {
    REQUIRE(contexts <= std::min(kMaxContexts, count()))
        << "a launch takes at most " << kMaxContexts << " contexts, each with a length";
    for (int i = 0; i < contexts; ++i) first_tokens[i + 1] = first_tokens[i] + context_tokens[i];
    each = (tokens - first_tokens[contexts]) / std::max(1, count() - contexts);
    REQUIRE(each >= 0 && first_token(count()) == tokens)
        << "every generation request must have as many tokens";
  }

  __host__ __device__ int count() const { return lengths.size[0]; }

  __host__ __device__ int first_token(int request) const {
    if (request < contexts) return first_tokens[request];
    return first_tokens[contexts] + (request - contexts) * each;
  }

  __host__ __device__ int tokens(int request) const {
    return request < contexts ? first_tokens[request + 1] - first_tokens[request] : each;
  }

  __device__ int length(int request) const { return *lengths.at(request); }

  __device__ int owner(int token) const {
    const int past = token - first_tokens[contexts];
    if (past >= 0) return contexts + (each == 1 ? past : past / each);
    int request = 0;
    while (first_tokens[request + 1] <= token) ++request;
    return request;
  }
};

struct Paging {
  uint8_t* pool;
  int pages, row_bytes, page_offset;
  View<int, 2> table;
  TokenShard shard;

  Paging(TensorView cache, int page_offset, TensorView page_table, int requests,
         TokenShard shard = {})
      : pages(cache.size(0)),
        row_bytes(kCacheRow * cache.dtype().bits / 8),
        page_offset(page_offset),
        table(view<int>(page_table, "page_table", {requests, -1}, 4)),
        shard(shard) {
    REQUIRE(cache.IsContiguous()) << "pages must be contiguous";
    const int shape[] = {-1, shard.page_rows(), kCacheRow};
    pool = is_fp8() ? view<e4m3>(cache, "pages", shape).data
                    : reinterpret_cast<uint8_t*>(view<bf16>(cache, "pages", shape).data);
  }

  __host__ __device__ bool is_fp8() const { return row_bytes == kCacheRow; }

  // Returns the index of a local position's row among all the rows of the pool.
  __device__ int index(int request, int position) const {
    const int page = *table.at(request, (position << shard.shift) / kPageTokens) + page_offset;
    return page * shard.page_rows() + (position & shard.page_rows() - 1);
  }

  __device__ uint8_t* row(int index) const { return pool + int64_t(index) * row_bytes; }

  __device__ uint8_t* row(int request, int position) const { return row(index(request, position)); }
};
