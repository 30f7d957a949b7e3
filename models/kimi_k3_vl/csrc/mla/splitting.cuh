// How absorbed attention shares its blocks between requests (split-KV, or flash decoding).
//
// A request's query rows are its new tokens times the heads, cut into tiles. Each tile takes one
// block for each split of the request's pages. A graph fixes only the number of blocks: at replay
// every tile gets one, and the spare ones go to the requests in proportion to their lengths. Where
// there are blocks to spare even at one page each, the tiles shrink, down to 8 rows.
#pragma once

#include "paging.cuh"

// Among the blocks of one request, the tile varies fastest.
struct RequestBlocks {
  int request, length, first_block, tiles, pages_each, tile_shift;

  __device__ int pages() const { return ceil_div(length, kPageTokens); }
  __device__ int splits() const { return ceil_div(pages(), pages_each); }
};

// This locates the splits of one query row, counted in rows of their results.
struct Partials {
  int first, stride, count;
};

// This is the work of one block. It has none if `pages` is not positive.
struct Split {
  int request, length, first_token, tokens, heads, first_row, rows, first_page, pages;

  // Counts the tokens from this split's start to the request's end.
  __device__ int remaining() const { return length - first_page * kPageTokens; }

  // Counts those of them that a row may attend to.
  __device__ int visible(int row) const {
    return remaining() - max(0, tokens - 1 - (first_row + row) / heads);
  }
};

struct Splitting {
  int heads, tile_shift, blocks, spare;
  Requests requests;

  Splitting(const Requests& requests, int heads, int tile_rows, int blocks)
      : heads(heads),
        tile_shift(__builtin_ctz(tile_rows)),
        blocks(blocks),
        spare(blocks),
        requests(requests) {
    for (int request = 0; request < requests.count(); ++request)
      spare -= tiles(request, tile_shift);
    REQUIRE(spare >= 0) << "every tile of query rows needs a block";
  }

  __host__ __device__ int tile_rows() const { return 1 << tile_shift; }

  __host__ __device__ int tiles(int request, int shift) const {
    return (requests.tokens(request) * heads + (1 << shift) - 1) >> shift;
  }

  // This and `of_block` are called by whole warps.
  __device__ Partials of_query(int token, int head) const {
    const int wanted = requests.owner(token);
    const RequestBlocks own = find([=](int request, int) { return request == wanted; });
    const int row = (token - requests.first_token(wanted)) * heads + head;
    const int block = own.first_block + (row >> own.tile_shift);
    Partials result{(block << tile_shift) + (row & (1 << own.tile_shift) - 1),
                    own.tiles << tile_shift, own.splits()};
    asm volatile("" : "+r"(result.first), "+r"(result.count));  // They are ready before the wait.
    return result;
  }

  __device__ Split of_block(int block) const {
    const RequestBlocks own = find([=](int, int end) { return block < end; });
    if (!own.tiles) return {};
    const int local = block - own.first_block, tokens = requests.tokens(own.request);
    const int first_row = local % own.tiles << own.tile_shift;
    const int first_page = local / own.tiles * own.pages_each;
    return {own.request,
            own.length,
            requests.first_token(own.request),
            tokens,
            heads,
            first_row,
            min(1 << own.tile_shift, tokens * heads - first_row),
            first_page,
            min(own.pages_each, own.pages() - first_page)};
  }

 private:
  // Finds the first request that `matches`, given the end of its blocks. A lane takes a request.
  template <class Matches>
  __device__ RequestBlocks find(Matches matches) const {
    const int lane = threadIdx.x % 32;
    unsigned work = 0;
#pragma unroll 1
    for (int request = lane; request < requests.count(); request += 32) {
      work += tiles(request, tile_shift) * ceil_div(requests.length(request), kPageTokens);
    }
    work = __reduce_add_sync(kWholeWarp, work);
    int shift = tile_shift;
    while (shift > 3 && work <= blocks >> (tile_shift - shift + 1)) --shift;
#pragma unroll 1
    for (int first = 0, before = 0; first < requests.count(); first += 32) {
      const int request = first + lane;
      const bool exists = request < requests.count();
      const int length = exists ? requests.length(request) : 0;
      const int across = exists ? tiles(request, shift) : 0, pages = ceil_div(length, kPageTokens);
      const int splits = shift < tile_shift ? max(pages, 1) : 1 + pages * spare / work;
      const int end = before + lane_prefix_sum(across * splits);
      if (const unsigned found = __ballot_sync(kWholeWarp, matches(request, end))) {
        auto its = [&](int x) { return __shfl_sync(kWholeWarp, x, __ffs(found) - 1); };
        return {its(request),
                its(length),
                its(end - across * splits),
                its(across),
                its(ceil_div(pages, splits)),
                shift};
      }
      before = __shfl_sync(kWholeWarp, end, 31);
    }
    return {};
  }
};

// Both kernels of absorbed attention take these. `mla_output` merges the splits' results.
struct AttendArguments {
  Paging paging;
  View<bf16, 3> absorbed, q_pe;
  View<float, 3> sums;  // Each of [blocks, tile rows, 512] is normalised by its own softmax.
  View<float, 2> lse;   // The log-sum-exp is in base 2.
  float scale;          // It includes log2(e).
  Splitting splitting;
};

// This locates a query row, from `column` on. Rows past the end repeat the last one.
struct QueryRow {
  const bf16 *absorbed, *q_pe;

  __device__ QueryRow(const AttendArguments& a, const Split& split, int row, int column) {
    const int index = split.first_row + min(row, split.rows - 1);
    const int token = split.first_token + index / split.heads, head = index % split.heads;
    absorbed = a.absorbed.at(token, head, column);
    q_pe = a.q_pe.at(token, head, column);
    asm volatile("" : "+l"(absorbed), "+l"(q_pe));  // They are ready before the wait.
  }
};
