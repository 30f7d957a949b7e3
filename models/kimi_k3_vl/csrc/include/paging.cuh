// The paged MLA cache, and how its pages are split between blocks.
#pragma once

#include "common.cuh"

constexpr int kPageTokens = 64, kLatent = 512, kCacheRow = 576;

// A request that verifies drafts has several new tokens. The kernels take each as a request of its
// own, which shares the pages and ends at that token.
struct Lengths {
  View<int, 1> totals;
  int rows_each;

  Lengths(TensorView kv_lens, int rows)
      : totals(view<int>(kv_lens, "kv_lens", {-1}, 4)), rows_each(rows / totals.size[0]) {
    REQUIRE(rows % totals.size[0] == 0) << "every request must have as many rows";
  }

  __device__ int owner(int row) const { return rows_each == 1 ? row : row / rows_each; }

  __device__ int of(int row) const {
    return *totals.at(owner(row)) + row + 1 - (owner(row) + 1) * rows_each;
  }
};

struct Paging {
  View<bf16, 3> pages;
  int page_offset;
  View<int, 2> table;
  Lengths lengths;

  Paging(TensorView pool, int page_offset, TensorView page_table, TensorView kv_lens, int requests)
      : pages(view<bf16>(pool, "pages", {-1, kPageTokens, kCacheRow})),
        page_offset(page_offset),
        table(view<int>(page_table, "page_table", {int(kv_lens.size(0)), -1}, 4)),
        lengths(kv_lens, requests) {}

  __device__ bf16* row(int request, int position) const {
    const int page = *table.at(lengths.owner(request), position / kPageTokens) + page_offset;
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
