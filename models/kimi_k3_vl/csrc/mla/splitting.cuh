// How absorbed attention shares its blocks between requests (split-KV, or flash decoding).
//
// A request's query rows are its new tokens times the heads, cut into tiles. Each tile takes one
// block for each split of the request's pages. A graph fixes only the number of blocks: at replay
// every tile gets one, and the spare ones go to the requests in proportion to their lengths.
// Blocks past the first wave are used only if the splits stay long.
//
// Here a page is 64 local positions. In a sharded cache it spans several of the pool's pages.
#pragma once

#include "paging.cuh"

// Among the blocks of one request, the tile varies fastest. `length` counts all ranks' tokens.
struct RequestBlocks {
  int request, length, first_block, tiles, pages, pages_each;
};

// This locates the splits of one query row, counted in rows of their results.
struct Partials {
  int first, stride, count;
};

// This is the work of one block. It has none if `pages` is not positive.
struct Split {
  int request, length, first_token, tokens, heads, first_row, rows, first_page, pages;
  TokenShard shard;

  // Counts the local tokens from this split's start to the request's end.
  __device__ int remaining() const { return shard.count(length) - first_page * kPageTokens; }

  // Counts those of them that a row may attend to. The causal mask goes by global position.
  __device__ int visible(int row) const {
    const int later = max(0, tokens - 1 - (first_row + row) / heads);
    return shard.count(length - later) - first_page * kPageTokens;
  }
};

struct Splitting {
  static constexpr int kLongSplit = 32;  // With this many pages, a block's fixed cost is small.

  int heads, tile_shift, blocks, wave, all_tiles = 0;
  TokenShard shard;
  Requests requests;

  Splitting() = default;

  Splitting(const Requests& requests, TokenShard shard, int heads, int tile_rows, int blocks,
            int multiprocessors)
      : heads(heads),
        tile_shift(__builtin_ctz(tile_rows)),
        blocks(blocks),
        wave(multiprocessors),
        shard(shard),
        requests(requests) {
    for (int request = 0; request < requests.count(); ++request) all_tiles += tiles(request);
    REQUIRE(all_tiles <= blocks) << "every tile of query rows needs a block";
  }

  __host__ __device__ int tile_rows() const { return 1 << tile_shift; }

  __host__ __device__ int tiles(int request) const {
    return (requests.tokens(request) * heads + tile_rows() - 1) >> tile_shift;
  }

  // This and `of_block` are called by whole warps.
  __device__ Partials of_query(int token, int head) const {
    const int wanted = requests.owner(token);
    const RequestBlocks own = find([=](int request, int) { return request == wanted; });
    const int row = (token - requests.first_token(wanted)) * heads + head;
    Partials result{(own.first_block << tile_shift) + row, own.tiles << tile_shift,
                    ceil_div(own.pages, own.pages_each)};
    asm volatile("" : "+r"(result.first), "+r"(result.count));  // They are ready before the wait.
    return result;
  }

  __device__ Split of_block(int block) const {
    const RequestBlocks own = find([=](int, int end) { return block < end; });
    if (!own.tiles) return {};
    const int local = block - own.first_block, tokens = requests.tokens(own.request);
    const int first_token = requests.first_token(own.request);
    const int first_row = local % own.tiles << tile_shift;
    const int rows = min(tile_rows(), tokens * heads - first_row);
    const int first_page = local / own.tiles * own.pages_each;
    const int pages = min(own.pages_each, own.pages - first_page);
    return {own.request, own.length, first_token, tokens, heads,
            first_row,   rows,       first_page,  pages,  shard};
  }

 private:
  __device__ int pages_of(int length) const { return ceil_div(shard.count(length), kPageTokens); }

  // Finds the first request that `matches`, given the end of its blocks. A lane takes a request.
  template <class Matches>
  __device__ RequestBlocks find(Matches matches) const {
    const int lane = threadIdx.x % 32;
    unsigned work = 0;
#pragma unroll 1
    for (int request = lane; request < requests.count(); request += 32) {
      work += tiles(request) * pages_of(requests.length(request));
    }
    work = max(1u, __reduce_add_sync(kWholeWarp, work));
    // With fewer spare blocks than tiles, only requests longer than the mean are split.
    const int least = max(wave, 2 * all_tiles - 1);
    const int spare = min(blocks, max(least, int(work / (kLongSplit * wave)) * wave)) - all_tiles;
#pragma unroll 1
    for (int first = 0, before = 0; first < requests.count(); first += 32) {
      const int request = first + lane;
      const bool exists = request < requests.count();
      const int length = exists ? requests.length(request) : 0;
      const int across = exists ? tiles(request) : 0, pages = pages_of(length);
      const int splits = 1 + pages * spare / work, each = max(1, ceil_div(pages, splits));
      const int end = before + lane_prefix_sum(across * splits), start = end - across * splits;
      if (const unsigned found = __ballot_sync(kWholeWarp, matches(request, end))) {
        auto its = [&](int x) { return __shfl_sync(kWholeWarp, x, __ffs(found) - 1); };
        return {its(request), its(length), its(start), its(across), its(pages), its(each)};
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

// On a rank that holds no token, every block is idle, and one must still await the predecessor.
__device__ inline void end_idle_block() {
  if (blockIdx.x == 0) pdl_wait();
}
