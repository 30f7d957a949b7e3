// The drafter's keys and values, in pages that are numbered as the target's are.
#pragma once

#include "paging.cuh"

struct DraftPaging {
  View<bf16, 6> pages;  // [pages, layers, KV heads, key or value, token, channel]
  int page_stride;      // the table counts this many entries for each page
  View<int, 2> table;
  View<int, 1> starts;
  int rows_each;

  DraftPaging(TensorView pool, int page_stride, TensorView page_table, TensorView starts, int rows)
      : pages(view<bf16>(pool, "pages", {-1, -1, -1, 2, kPageTokens, -1})),
        page_stride(page_stride),
        table(view<int>(page_table, "page_table", {int(starts.size(0)), -1}, 4)),
        starts(view<int>(starts, "starts", {-1}, 4)),
        rows_each(rows / starts.size(0)) {
    REQUIRE(rows % starts.size(0) == 0) << "every request must have as many rows";
  }

  __host__ __device__ int layers() const { return pages.size[1]; }
  __host__ __device__ int kv_heads() const { return pages.size[2]; }
  __host__ __device__ int dim() const { return pages.size[5]; }

  __device__ int page(int request, int index) const {
    return *table.at(request, index) / page_stride;
  }
};
