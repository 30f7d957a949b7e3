// The paged MLA cache, and how its pages are split between blocks.
#pragma once

#include "common.cuh"

constexpr int kPageTokens = 64, kLatent = 512, kCacheRow = 576;

struct Paging {
  View<bf16, 3> pages;
  int page_offset;
  View<int, 2> table;
  View<int, 1> lengths;

  Paging(TensorView pool, int page_offset, TensorView page_table, TensorView kv_lens, int requests)
      : pages(view<bf16>(pool, "pages", {-1, kPageTokens, kCacheRow})),
        page_offset(page_offset),
        table(view<int>(page_table, "page_table", {requests, -1}, 4)),
        lengths(view<int>(kv_lens, "kv_lens", {requests}, 4)) {}

  __device__ bf16* row(int request, int position) const {
    const int page = *table.at(request, position / kPageTokens) + page_offset;
    return pages.at(page, position % kPageTokens);
  }
};

// A graph fixes the number of splits, and the length at replay decides how many have work.
struct Splitting {
  int pages, pages_each;

  __device__ Splitting(int length, int splits)
      : pages(ceil_div(length, kPageTokens)), pages_each(ceil_div(pages, splits)) {}

  __device__ int used() const { return ceil_div(pages, pages_each); }
};
